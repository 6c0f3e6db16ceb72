// Everything from the cluster enters the page as text nodes, never as markup.

const POLL_MS = 1000;
const TIMEOUT_MS = 8000;
const HISTORY = 60;
const MOST_ROWS = 200;
const NONE = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const byId = (id) => document.getElementById(id);
const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);
const known = (value, format) => (value === null ? NONE : format(value));

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

function age(seconds) {
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${whole(seconds / 60)} min` : `${whole(seconds / 3600)} h`;
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const cell = (className, ...children) => element("td", className, ...children);
const number = (text) => cell("number", text);
const note = (...children) => element("small", "", ...children);
const code = (text) => (text ? element("code", "", text) : NONE);

function site(text) {
  return text ? Object.assign(code(text.split(/[\\/]/).at(-1)), { title: text }) : NONE;
}

function gauge(share) {
  const filled = element("span", "");
  filled.style.width = `${100 * Math.min(share, 1)}%`;
  return element("span", share > 0.9 ? "gauge full" : "gauge", filled);
}

function sparkline(values) {
  const [svg, line] = ["svg", "polyline"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  const [top, first] = [Math.max(1, ...values), HISTORY - values.length];
  svg.setAttribute("viewBox", `0 0 ${HISTORY - 1} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  line.setAttribute("points", values.map((value, i) => [first + i, 1 - value / top]).join(" "));
  svg.append(line);
  return svg;
}

// Keeps the cells that have not changed, so that an ID or a message stays selected for copying.
function fill(id, items, cellsOf) {
  const table = byId(id);
  const body = table.tBodies[0];
  const across = (text) => [Object.assign(cell("quiet", text), { colSpan: 99 })];
  const rows = items.slice(0, MOST_ROWS).map(cellsOf);
  if (items.length > MOST_ROWS) rows.push(across(`And ${whole(items.length - MOST_ROWS)} more.`));
  if (!items.length) rows.push(across(table.dataset.empty));
  table.tHead.hidden = !items.length;
  while (body.rows.length > rows.length) body.deleteRow(-1);
  rows.forEach((cells, index) => {
    const row = body.rows[index] ?? body.insertRow();
    if (row.cells.length !== cells.length) return row.replaceChildren(...cells);
    cells.forEach((fresh, at) => fresh.isEqualNode(row.cells[at]) || row.cells[at].replaceWith(fresh));
  });
}

// Gives each entry `rate(counter)` since the last answer, and the `history` of its op rate.
function follow(entries, earlier, keyOf, seconds) {
  const before = new Map(earlier.map((entry) => [keyOf(entry), entry]));
  for (const entry of entries) {
    const old = before.get(keyOf(entry));
    const isComparable = old && old.answered !== false && entry.answered !== false;
    const counts = isComparable ? { ...old, rate: null } : null;
    entry.rate = (name) => counts && Math.max(0, entry[name] - counts[name]) / seconds;
    entry.history = old ? [...old.history, entry.rate("ops") ?? 0].slice(-HISTORY) : [];
  }
}

function workerCells(worker) {
  const details = `${worker.address} · ${worker.devices.join(", ")}`;
  const name = cell("name", worker.name, note(details));
  name.title = `process ${worker.pid} on ${worker.host}`;
  if (!worker.answered) return [name, Object.assign(cell("bad", "No answer"), { colSpan: 6 })];
  const [held, limit] = [worker.live_bytes, worker.memory_limit_bytes];
  return [
    name,
    cell("", size(held), element("span", "quiet", ` of ${size(limit)}`), gauge(held / limit)),
    number(whole(worker.live_tensors)),
    number(known(worker.rate("ops"), whole)),
    cell("", sparkline(worker.history)),
    number(known(worker.rate("received_bytes"), size)),
    number(known(worker.rate("sent_bytes"), size)),
  ];
}

const runningCells = (work) => [
  work.op ? cell("name", work.op) : cell("quiet", "small ops"),
  cell("prose", work.worker),
  cell("", code(work.context)),
  cell("prose", site(work.site)),
  number(known(work.running_s, age)),
];

const contextCells = (context) => [
  cell("", code(context.id)),
  cell("prose", context.client),
  number(whole(context.live_tensors)),
  number(size(context.live_bytes)),
  number(whole(context.ops)),
  number(known(context.rate("ops"), whole)),
];

const failureCells = (failure) => [
  cell("bad", failure.kind, failure.count > 1 ? note(`${whole(failure.count)} times`) : ""),
  cell("prose", failure.message, failure.op ? note(`${failure.op} at `, site(failure.site)) : ""),
  cell("prose", failure.worker ?? NONE),
  cell("", code(failure.context)),
  number(age(failure.age_s)),
];

let last = { workers: [], contexts: [] };

function show(status) {
  // The coordinator gives the same answer to all who ask within a moment.
  if (status.clock_s === last.clock_s) return;
  const { workers, contexts } = status;
  const seconds = status.clock_s - last.clock_s;
  follow(workers, last.workers, (worker) => `${worker.name} ${worker.pid}`, seconds);
  follow(contexts, last.contexts, (context) => context.id, seconds);
  byId("cluster").textContent = `coordinator ${status.address} · view ${status.view_id}`;
  byId("total-workers").textContent = whole(workers.length);
  byId("total-contexts").textContent = whole(contexts.length);
  byId("total-memory").textContent = size(sum(workers, (worker) => worker.live_bytes));
  byId("total-rate").textContent = seconds ? whole(sum(workers, (w) => w.rate("ops"))) : NONE;
  fill("workers", workers, workerCells);
  fill("running", status.running, runningCells);
  fill("contexts", contexts.toSorted((a, b) => b.live_bytes - a.live_bytes), contextCells);
  fill("failures", status.failures, failureCells);
  last = status;
}

async function problemWithRefresh() {
  let status;
  try {
    const answer = await fetch("status.json", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (answer.status === 401) return "The token has changed: reload to enter it";
    status = await answer.json();
  } catch {
    return "The coordinator does not answer";
  }
  show(status);
  return null;
}

for (;;) {
  // A tab that nobody is looking at costs the cluster nothing.
  if (!document.hidden) {
    const problem = await problemWithRefresh();
    byId("state").textContent = problem ?? "Live";
    document.body.classList.toggle("stale", problem !== null);
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
