'use strict';

const PAGE_ROWS = 200;

// Strings become text nodes, so nothing from a model or a tool is ever parsed as markup.
function make(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(child => child != null));
  return node;
}

function button(label, onclick) {
  return Object.assign(make('button', '', label), { onclick });
}

function clock(time) {
  return new Date(time).toLocaleString('sv');
}

function fields(pairs) {
  const given = pairs.filter(([, value]) => value != null && value !== '');
  return make('dl', '', ...given.flatMap(([name, value]) => [make('dt', '', name), make('dd', '', value)]));
}

function diffView(diff) {
  const kinds = { '+': 'added', '-': 'removed', '@': 'hunk' };
  return make('pre', '', ...diff.split(/(?<=\n)/).map(line => make('span', kinds[line[0]] ?? '', line)));
}

function callDetails(call) {
  const block = text => (text ? make('pre', '', text) : null);
  const args = Object.entries(call.args).filter(() => !call.diff || call.tool === 'bash');
  return fields([
    ['Key', make('code', '', call.key)],
    ['Effect class', call.effect ?? 'never started'],
    ['Attempts', call.attempts.map(attempt => clock(attempt.time)).join(', ')],
    ['Duration', call.durationMs == null ? null : `${call.durationMs} ms`],
    ['Exit status', call.exitCode?.toString()],
    ['Approved by', call.approvedBy],
    ['Refused by', call.refusedBy],
    ['Resolved by', call.resolvedBy],
    ...args.map(([name, value]) => [name, block(typeof value === 'string' ? value : JSON.stringify(value, null, 2))]),
    ['Result', block(call.result)],
    ['Diff', call.diff ? diffView(call.diff) : null],
  ]);
}

function timelineRow(row) {
  const time = make('time', '', clock(row.time));
  if (row.mark) {
    return make('div', `row mark ${row.mark}`, time, make('span', 'state', row.mark), make('span', 'what', row.text));
  }
  const notes = [row.recovery && `recovered: ${row.recovery}`, row.repeat && 'repeat', row.mayHaveLostWrites && 'may have lost writes'];
  const state = make('span', `state ${row.state}`, row.state.replace('awaiting_approval', 'waiting').replace('_', ' '));
  const note = make('span', 'note', notes.filter(Boolean).join(', '));
  const summary = make('summary', 'row', time, state, make('code', 'what', row.label), note, make('code', 'key', row.key.slice(0, 8)));
  const details = make('details', '', summary);
  details.addEventListener('toggle', () => details.append(callDetails(row)), { once: true });
  return details;
}

// Shows `items` a page at a time, so that ten thousand cost no more than ten.
function paged(container, items, render) {
  let shown = 0;
  const more = button('', () => {
    more.before(...items.slice(shown, (shown += PAGE_ROWS)).map(render));
    more.textContent = `Show more (${items.length - shown} left)`;
    more.hidden = shown >= items.length;
  });
  container.replaceChildren(more);
  more.onclick();
  return container;
}

function timeline(rows) {
  const filters = {
    Everything: () => true,
    'Side effects': row => row.effect && row.effect !== 'read-only',
    'Changed files': row => row.diff,
    'Failures and doubts': row => ['failed', 'denied', 'in_doubt', 'awaiting_approval'].includes(row.state),
    'Crashes and recoveries': row => row.mark === 'crash' || row.recovery,
    Messages: row => row.mark === 'user' || row.mark === 'model',
  };
  const [list, count] = [make('div', ''), make('span', 'dim')];
  const choice = Object.assign(make('select', '', ...Object.keys(filters).map(name => make('option', '', name))), { ariaLabel: 'Show' });
  const search = Object.assign(make('input', ''), { type: 'search', placeholder: 'Search', ariaLabel: 'Search' });
  choice.onchange = search.oninput = () => {
    const words = search.value.toLowerCase();
    const has = row => [row.label, row.text, row.key, row.result, row.diff].some(text => text?.toLowerCase().includes(words));
    const found = rows.filter(row => filters[choice.value](row) && has(row));
    count.textContent = `${found.length} of ${rows.length}`;
    paged(list, found, timelineRow);
  };
  search.oninput();
  return make('div', '', make('div', 'controls', choice, search, count, make('span', 'dim', 'Click a call for its result and diff.')), list);
}

function costChart(points, rows) {
  const shape = (tag, attributes) => {
    const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
    Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
    return node;
  };
  const [start, [end, dollars, tokens]] = [Date.parse(rows[0].time), points.at(-1)];
  const x = time => (1000 * (time - start)) / Math.max(end - start, 1);
  const y = point => 98 - 94 * (dollars ? point[1] / dollars : point[2] / Math.max(tokens, 1));
  const total = dollars ? `$${dollars.toFixed(4)}` : `${tokens} tokens (no price is known)`;
  const chart = shape('svg', { viewBox: '0 0 1000 100', preserveAspectRatio: 'none', role: 'img', 'aria-label': `Rising to ${total}` });
  const crashes = rows.filter(row => row.mark === 'crash').map(row => x(Date.parse(row.time)));
  chart.append(...crashes.map(at => shape('line', { x1: at, x2: at, y1: 0, y2: 100 })));
  chart.append(shape('polyline', { points: ['0,98', ...points.map((point, at) => `${x(point[0])},${at ? y(points[at - 1]) : 98} ${x(point[0])},${y(point)}`)].join(' ') }));
  const legend = `0 to ${total}${crashes.length ? '; dashed lines are crashes' : ''}`;
  return make('div', '', chart, make('div', 'axis', ...[clock(start), legend, clock(end)].map(text => make('span', '', text))));
}

// A stretch without forks is one flat list, with runs of tool calls folded into a line.
function tree(nodes, leaf) {
  const [byId, children] = [new Map(nodes.map(node => [node.id, node])), Map.groupBy(nodes, node => node.parent)];
  const current = new Set();
  for (let id = leaf; id != null; id = byId.get(id).parent) current.add(id);
  const stretch = first => {
    const lines = [];
    let next = [first];
    while (next.length === 1) {
      const [node, last] = [next[0], lines.at(-1)];
      if (node.kind === 'calls' && last?.kind === 'calls') last.more += 1;
      else if (node.kind !== 'setup') lines.push({ ...node, more: 0 });
      next = children.get(node.id) ?? [];
    }
    const line = ({ id, kind, label, more }) =>
      make('li', current.has(id) ? '' : 'off', make('span', 'dim', `${kind}: `), label, more ? ` and ${more} more steps` : '');
    const list = paged(make('ul', ''), lines, line);
    list.append(...next.map(stretch));
    return list;
  };
  return make('div', 'tree', ...(children.get(null) ?? []).map(stretch));
}

function showReport(container, data) {
  document.title = data.title;
  const section = (heading, body) => (body ? [make('h2', '', heading), body] : []);
  container.replaceChildren(
    make('h1', '', data.title),
    fields(data.summary.map(([heading, lines]) => [heading, lines.join('\n')])),
    ...section('Cost over time', data.cost.length && data.timeline.length && costChart(data.cost, data.timeline)),
    ...section('Session tree', data.tree.length && tree(data.tree, data.leaf)),
    ...section('Timeline', timeline(data.timeline)),
  );
}
