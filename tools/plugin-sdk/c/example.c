/* A plugin with one tool. Build it with: cc -shared -fPIC example.c -o clock.so */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "oncely_plugin.h"

#ifndef SPOKEN_ABI
#define SPOKEN_ABI ONCELY_PLUGIN_ABI
#endif

uint32_t oncely_plugin_abi(uint32_t newest) {
    (void)newest;
    return SPOKEN_ABI;
}

void oncely_plugin_answer(const char *request, size_t length, oncely_reply reply, void *context) {
    char answer[128] = "{\"tools\": [{\"name\": \"clock\", \"description\": \"Gives the time.\", \"readOnly\": true}]}";
    (void)length;
    if (strcmp(request, "{\"type\":\"describe\"}") != 0)
        snprintf(answer, sizeof answer, "{\"text\": \"%lld seconds since 1970\"}", (long long)time(NULL));
    reply(context, answer, strlen(answer));
}
