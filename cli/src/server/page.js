// The server's page. `make`, `button`, `fields`, `paged` and `showReport` are the report's.

const RETRY_MS = 1000;
const REFRESH_MS = 1000;
const LIVE_CHARS = 20000;

const [notice, view] = [make('span', 'error'), make('div', '')];
const link = (className, href, ...children) => Object.assign(make('a', className, ...children), { href });
const pause = ms => new Promise(resolve => setTimeout(resolve, ms));
let [showing, readOnly] = [new AbortController(), true];
notice.role = 'alert';
document.getElementById('report').append(make('nav', '', link('', '#', 'Oncely'), notice), view);

async function request(path, body, headers = {}) {
  const response = await fetch(path, {
    method: body ? 'POST' : 'GET',
    body: body && JSON.stringify(body),
    headers: { authorization: `Bearer ${sessionStorage.token}`, ...headers },
    signal: showing.signal,
  });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error), { status: response.status });
}

const ask = async (...args) => (await request(...args)).json();

function reporting(work) {
  return async (...args) => {
    try {
      await work(...args);
      notice.textContent = '';
    } catch (error) {
      if (error.name !== 'AbortError') notice.textContent = error.message;
    }
  };
}

// A message keeps its key until the server has it, so that sending it again is safe.
function composer(label, actions) {
  const text = Object.assign(make('textarea', ''), { placeholder: label, ariaLabel: label, rows: 2 });
  let key;
  text.oninput = () => (key = crypto.randomUUID());
  const send = action => reporting(async () => {
    await action({ message: text.value }, { 'idempotency-key': key });
    text.value = '';
  });
  const buttons = Object.entries(actions).map(([name, action]) => button(name, send(action)));
  text.oninput();
  return make('div', 'controls', text, ...buttons);
}

async function showSessions(signal) {
  const list = make('div', '');
  const start = async (message, key) => (location.hash = (await ask('v1/sessions', message, key)).id);
  const row = ({ id, updated, status, name, prompt, cost }) =>
    link('row', `#${id}`, make('time', '', clock(updated)), make('span', `state ${status}`, status),
      make('span', 'what', name && make('b', '', `${name} `), prompt), make('span', 'dim', `$${cost.toFixed(2)}`), make('code', 'key', id.slice(0, 8)));
  document.title = 'Oncely';
  view.replaceChildren(make('h1', '', 'Sessions'), readOnly ? '' : composer('A new task', { Start: start }), list);
  for (let shown; !signal.aborted; await pause(REFRESH_MS)) {
    const listed = await ask('v1/sessions').catch(() => null);
    if (!listed || shown === (shown = JSON.stringify(listed))) continue;
    const { sessions, total } = listed;
    const heldFirst = sessions.toSorted((a, b) => (b.status === 'held') - (a.status === 'held'));
    paged(list, heldFirst, row).append(make('p', 'dim', total > sessions.length ? `The newest ${sessions.length} of ${total}.` : total ? '' : 'None yet.'));
  }
}

function holdView(hold, path, refresh) {
  const note = Object.assign(make('input', ''), { placeholder: 'A note for the model', ariaLabel: 'Note' });
  const answer = ({ label, command }) => button(label, reporting(async () => {
    await ask(`${path}/commands`, { ...command, note: note.value || null, by: sessionStorage.by || undefined });
    await refresh();
  }));
  const args = Object.entries(hold.args ?? {}).map(([name, value]) => [name, make('pre', '', typeof value === 'string' ? value : JSON.stringify(value, null, 2))]);
  return make('div', 'question', make('p', 'hold', hold.question), fields([['Tool', hold.toolName], ...args, ['Known', hold.known]]),
    readOnly ? null : make('div', 'controls', note, ...hold.answers.map(answer)));
}

// EventSource cannot send the token.
async function follow(path, last, signal, each) {
  for (; !signal.aborted; await pause(RETRY_MS)) {
    try {
      let rest = '';
      for await (const chunk of (await request(`${path}/events`, null, { 'last-event-id': last })).body.pipeThrough(new TextDecoderStream())) {
        const messages = (rest + chunk).split('\n\n');
        rest = messages.pop();
        for (const lines of messages.map(message => message.split('\n'))) {
          const [id, data] = ['id:', 'data:'].map(name => lines.find(line => line.startsWith(name))?.slice(name.length).trim());
          last = id ?? last;
          if (data) each(JSON.parse(data), id);
        }
      }
    } catch {}
    if (!signal.aborted) notice.textContent = 'The server is out of reach; trying again.';
  }
}

async function showSession(id, signal) {
  const path = `v1/sessions/${encodeURIComponent(id)}`;
  const [title, status, holds, live, report] = [make('h1', ''), make('b', ''), make('div', ''), make('pre', 'live'), make('div', 'report')];
  const order = name => button(name, reporting(async () => ask(`${path}/${name.toLowerCase()}`, {}).then(refresh)));
  const [abort, resume, reason] = [order('Abort'), order('Resume'), make('span', 'dim')];
  const send = route => (message, key) => ask(`${path}/${route}`, message, key);
  let [asked, stale] = ['', false];
  async function refresh() {
    const [session, data] = await Promise.all([ask(path), ask(`${path}/report`)]);
    Object.assign(status, { className: session.status, textContent: session.status });
    reason.textContent = session.reason ?? (session.queued ? `${session.queued} queued` : '');
    abort.hidden = readOnly || !['running', 'waiting', 'held', 'interrupted'].includes(session.status);
    resume.hidden = readOnly || !['failed', 'limit', 'interrupted'].includes(session.status);
    if (asked !== (asked = JSON.stringify(session.holds))) holds.replaceChildren(...session.holds.map(hold => holdView(hold, path, refresh)));
    // Drawing it again would close what the reader has open.
    stale = report.querySelector('details[open], input:not(:placeholder-shown), option:checked:not(:first-child)') != null;
    title.textContent = data.title;
    if (!stale) showReport(report, { ...data, summary: data.summary.filter(([heading]) => !['Outcome', 'Waiting'].includes(heading)) });
    return session;
  }
  const { seq, answer } = await refresh();
  live.textContent = answer ?? '';
  const message = composer('A message', { 'Steer this run': send('steer'), 'Send after it': send('messages') });
  view.replaceChildren(title, make('div', 'controls', status, reason, abort, resume), readOnly ? '' : message, holds, live, report);
  follow(path, seq, signal, (events, id) => {
    if (!events.length) notice.textContent = '';
    stale ||= id != null;
    for (const event of events) {
      const { type, delta, content } = event.assistantMessageEvent ?? {};
      if (type === 'text_start') live.textContent = '';
      if (type === 'text_delta') live.textContent = (live.textContent + delta).slice(-LIVE_CHARS);
      if (type === 'text_end') live.textContent = content;
      if (event.partialResult) live.textContent = `${event.args.command ?? event.toolName}\n${event.partialResult.content[0]?.text ?? ''}`;
    }
    live.scrollTop = live.scrollHeight;
  });
  // A long report takes a while to make, so it is asked for that much less often.
  for (let took = 0; !signal.aborted; await pause(Math.max(REFRESH_MS / 4, 10 * took))) {
    const began = performance.now();
    if (stale) await refresh().catch(() => {});
    took = performance.now() - began;
  }
}

function showSignIn() {
  const token = Object.assign(make('input', ''), { type: 'password', placeholder: 'Token', ariaLabel: 'Token', required: true });
  const name = Object.assign(make('input', ''), { placeholder: 'Your name, for the audit', ariaLabel: 'Name' });
  const form = make('form', 'controls', token, name, make('button', '', 'Sign in'));
  form.onsubmit = event => {
    event.preventDefault();
    Object.assign(sessionStorage, { token: token.value.trim(), by: name.value.trim() });
    show();
  };
  view.replaceChildren(make('h1', '', 'Sign in'), make('p', 'dim', 'On the server, the token is in ~/.oncely/server/token. The one in read-token can only look.'), form);
}

const show = reporting(async () => {
  showing.abort();
  showing = new AbortController();
  notice.textContent = '';
  showSignIn();
  if (!sessionStorage.token) return;
  ({ readOnly } = await ask('health').catch(error => Promise.reject(error.status === 401 ? new Error('That token is wrong.') : error)));
  view.replaceChildren();
  await (location.hash.length > 1 ? showSession(decodeURIComponent(location.hash.slice(1)), showing.signal) : showSessions(showing.signal));
});
onhashchange = show;
show();
