/* What a native Oncely plugin exports. Requests and answers are JSON in UTF-8; docs/plugins.md lists them. */
#ifndef ONCELY_PLUGIN_H
#define ONCELY_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#define ONCELY_PLUGIN_ABI 1

#ifdef __cplusplus
extern "C" {
#endif

/* Copies the answer before it returns. */
typedef void (*oncely_reply)(void *context, const char *answer, size_t length);

/* Given the newest version that the host knows, returns the one that the plugin will speak. */
uint32_t oncely_plugin_abi(uint32_t newest);

/* Calls `reply` once, before it returns. `request` ends in a NUL that `length` does not count.
   It may be called from several threads at once. */
void oncely_plugin_answer(const char *request, size_t length, oncely_reply reply, void *context);

#ifdef __cplusplus
}
#endif
#endif
