// Everything from the cluster enters the page as text nodes, never as markup.

const POLL_MS = 1000;
// The coordinator waits 2 s for a silent worker, and somewhat more in a large cluster.
const LATE_MS = 4000;
const TIMEOUT_MS = 15000;
// How much is shown: rates in a worker's chart, rows in a table, names in a list, and kept keys.
const MOST = { rates: 60, rows: 200, names: 3, keys: 8 };
const NONE = "–";
const UNKNOWN = "Unknown";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const byId = (id) => document.getElementById(id);
const known = (value, format, otherwise = NONE) => (value === null ? otherwise : format(value));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

function age(seconds) {
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${whole(seconds / 60)} min` : `${whole(seconds / 3600)} h`;
}

function some(texts) {
  const more = texts.length - MOST.names;
  return texts.slice(0, MOST.names).join(", ") + (more > 0 ? ` and ${whole(more)} more` : "");
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

const cell = (className, ...children) => element("td", className, ...children);
const span = (className, ...children) => element("span", className, ...children);
const number = (text) => cell("number", text);
const note = (...children) => element("small", "", ...children);
const warning = (text) => element("small", "warning", text);
const code = (text) => element("code", "", text);
const site = (text) => Object.assign(code(text.split(/[\\/]/).at(-1)), { title: text });
const lastKnown = ({ last_known: last }) => `held ${size(last.held_bytes)} ${age(last.age_s)} ago`;

// Each word is a box, so that no line ends in the middle of a flag.
function command(text) {
  const words = text.split(/( )/).map((word) => (word === " " ? word : span("", word)));
  return element("div", "command", element("button", "", "Copy"), element("code", "", ...words));
}

function gauge(share) {
  const filled = span("");
  filled.style.width = `${100 * Math.min(share, 1)}%`;
  return span(share > 0.9 ? "gauge full" : "gauge", filled);
}

// A rate that is not known leaves a gap.
function sparkline(values) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [svg, top, first] = [make("svg"), Math.max(1, ...values), MOST.rates - values.length];
  svg.setAttribute("viewBox", `0 0 ${MOST.rates - 1} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  const points = values.map((value, i) => (value === null ? "|" : [first + i, 1 - value / top]));
  for (const run of points.join(" ").split("|")) {
    svg.appendChild(make("polyline")).setAttribute("points", run);
  }
  return svg;
}

// Keeps the children that have not changed, so that an ID or a message stays selected for copying.
function update(parent, children) {
  while (parent.children.length > children.length) parent.lastElementChild.remove();
  children.forEach((fresh, at) => {
    const old = parent.children[at];
    if (!old) parent.append(fresh);
    else if (!fresh.isEqualNode(old)) old.replaceWith(fresh);
  });
}

function fill(id, items, cellsOf, whenEmpty) {
  const table = byId(id);
  const [body, headings] = [table.tBodies[0], table.tHead.rows[0].cells];
  const across = (text) => [Object.assign(cell("quiet", text), { colSpan: headings.length })];
  const rows = items.slice(0, MOST.rows).map(cellsOf);
  if (items.length > MOST.rows) rows.push(across(`And ${whole(items.length - MOST.rows)} more.`));
  if (!items.length && whenEmpty) rows.push(across(whenEmpty));
  table.tHead.hidden = !items.length;
  while (body.rows.length > rows.length) body.deleteRow(-1);
  rows.forEach((cells, index) => {
    cells.forEach((each, at) => (each.dataset.heading = headings[at].textContent));
    update(body.rows[index] ?? body.insertRow(), cells);
  });
}

// Gives each entry `rate(counter)` since the last answer, and the `history` of its op rate.
function follow(entries, earlier, keyOf, seconds) {
  const before = new Map(earlier.map((entry) => [keyOf(entry), entry]));
  const isWhole = (entry) => entry && entry.answered !== false && !entry.is_partial;
  for (const entry of entries) {
    const old = before.get(keyOf(entry));
    const counts = isWhole(old) && isWhole(entry) ? { ...old, rate: null } : null;
    entry.rate = (name) => counts && Math.max(0, entry[name] - counts[name]) / seconds;
    entry.history = old ? [...old.history, entry.rate("ops")].slice(-MOST.rates) : [];
  }
}

function workerCells(worker) {
  const where = [worker.address, ...(worker.devices ?? [])].join(" · ");
  const process = `process ${worker.pid} on ${worker.host}`;
  const name = cell("name", worker.name, note(process), note(where));
  if (!worker.answered) {
    const trouble = worker.reason
      ? span("bad", `Lost ${age(worker.age_s)} ago: ${worker.reason}`)
      : span("warning", `No answer for ${age(worker.silent_s)}`);
    const held = worker.last_known && note(`It ${lastKnown(worker)}.`);
    return [name, Object.assign(cell("", trouble, held), { colSpan: 6 })];
  }
  const [held, limit] = [worker.held_bytes, worker.memory_limit_bytes];
  const parts = [
    `${size(worker.free_bytes)} free`,
    worker.named_bytes && `containers hold ${size(worker.named_bytes)}`,
    worker.kept_bytes && `names keep ${size(worker.kept_bytes)}`,
    worker.silent_client_bytes && `silent clients hold ${size(worker.silent_client_bytes)}`,
  ];
  const rest = note(parts.filter(Boolean).join(" · "));
  return [
    name,
    cell("", size(held), span("quiet", ` of ${size(limit)}`), gauge(held / limit), rest),
    number(whole(worker.live_tensors)),
    number(known(worker.rate("ops"), whole)),
    cell("chart", sparkline(worker.history)),
    number(known(worker.rate("received_bytes"), size)),
    number(known(worker.rate("sent_bytes"), size)),
  ];
}

function heldCell(holder, context) {
  const shares = Object.entries(holder.by_worker).toSorted((a, b) => b[1] - a[1]);
  const places = shares.map(([name, n]) => `${shares.length > 1 ? size(n) : ""} on ${name}`.trim());
  const amount = (bytes) => (holder.is_partial ? "At least " : "") + size(bytes);
  const earlier = holder.last_known ? `, where it ${lastKnown(holder)}` : "";
  const rate = context?.rate("ops");
  const work = context && !holder.is_partial && [
    counted(context.live_tensors, "tensor"),
    counted(context.ops, "op") + (rate ? `, ${whole(rate)} a second` : ""),
  ];
  return cell(
    "",
    span("name", known(holder.held_bytes, amount, UNKNOWN)),
    note(some(places)),
    holder.unknown_on.length && warning(`Unknown on ${some(holder.unknown_on)}${earlier}`),
    work && note(work.join(" · ")),
  );
}

function containerCells(holder) {
  const contents = [
    holder.variables && note(counted(holder.variables, "variable")),
    holder.lost_variables && warning(counted(holder.lost_variables, "lost variable")),
    holder.resources && note(`${counted(holder.resources, "resource")} of unknown size`),
  ];
  const ways = [
    holder.discard && command(holder.discard),
    holder.discard && note("In any client, this deletes its largest variable."),
    holder.resources && note("A resource goes when a client calls its delete()."),
  ];
  const name = cell("name", `Container ${holder.container}`, ...contents);
  return [name, heldCell(holder), cell("", ...ways)];
}

// A name is its user's text, which a shell must take as one word.
function commandFor(template, name) {
  const word = /^\w[\w.-]*$/.test(name) ? name : `'${name.replaceAll("'", "'\\''")}'`;
  return command(template.replace("CONTEXT", () => word));
}

function nameCells({ name, client, is_busy: isBusy, run, kept }, commands) {
  const isRunning = run?.state === "running";
  const holder = client ? `Held by ${client}` : isBusy && "Its work goes on";
  const story = run && note(`${run.script} ${run.outcome}`);
  const tensors = kept.slice(0, MOST.keys).map((tensor) => {
    const { key, dtype, shape, pieces, loss, has_failed: failed } = tensor;
    const cut = pieces > 1 ? ` in ${counted(pieces, "piece")}` : "";
    const text = `${key}: ${dtype} [${shape.join(", ")}]${cut}`;
    return loss || failed ? warning(`${text}, ${loss ? "lost" : "failed"}`) : note(text);
  });
  const more = kept.length > MOST.keys && note(`and ${whole(kept.length - MOST.keys)} more`);
  const ways = [(isRunning || isBusy) && commands.cancel, commands.close].filter(Boolean);
  return [
    cell("name", name, !isRunning && holder && note(holder), story),
    cell("", counted(kept.length, "tensor"), ...tensors, more),
    cell("", ...ways.map((template) => commandFor(template, name))),
  ];
}

function holderCells(holder, contexts, commands) {
  if (holder.kind === "container") return containerCells(holder);
  if (holder.kind === "kept") {
    const name = cell("name", holder.name, note("kept, with no client"));
    return [name, heldCell(holder), cell("", commandFor(commands.close, holder.name))];
  }
  const context = contexts.get(holder.context);
  const id = note("context ", code(holder.context), holder.name && `, named ${holder.name}`);
  const silence = holder.silent_s && warning(`Silent for ${age(holder.silent_s)}`);
  const ways = context
    ? [commands.cancel, commands.close].map((text) => command(text.replace("CONTEXT", context.id)))
    : [note("The worker frees this when it hears of the end.")];
  const name = cell("name", context ? holder.client : "An ended context", id, silence);
  return [name, heldCell(holder, context), cell("", ...ways)];
}

function clientCell({ client, context, context_is_open: isOpen = true }) {
  return cell("client", client, context && note("context ", code(context), !isOpen && ", ended"));
}

const runningCells = (work) => [
  cell(
    "name",
    work.op ?? "small ops",
    work.site && note("at ", site(work.site)),
    work.stale_s !== null && warning(`As of ${age(work.stale_s)} ago`),
  ),
  clientCell(work),
  cell("short", work.worker),
  number(known(work.running_s, age, "")),
];

const failureCells = (failure) => [
  cell(
    "",
    span("bad name", failure.kind),
    failure.count > 1 && span("quiet", ` ${whole(failure.count)} times`),
    element("div", "", failure.message),
    failure.op && note(failure.op, failure.site && " at ", failure.site && site(failure.site)),
  ),
  clientCell(failure),
  cell("short", failure.worker),
  number(age(failure.age_s)),
];

function showTotals({ workers, memory, expected_workers: expected }) {
  const answering = workers.filter((worker) => worker.answered);
  const rates = answering.map((worker) => worker.rate("ops")).filter((rate) => rate !== null);
  const rate = rates.length ? rates.reduce((a, b) => a + b) : null;
  const total = (id, value, format, ...more) => {
    const gap = memory.is_partial && warning("on the workers that answer");
    const nothing = workers.length && !answering.length ? UNKNOWN : NONE;
    const parts = value === null ? [nothing] : [format(value), ...more, gap];
    update(byId(id), [element("div", "", ...parts)]);
  };
  const count = whole(answering.length) + (expected ? ` of ${whole(expected)}` : "");
  const isShort = !expected || answering.length < expected;
  update(byId("total-workers"), [span(isShort ? "warning" : "", count)]);
  total("total-memory", memory.held_bytes, size, gauge(memory.held_bytes / memory.limit_bytes));
  total("total-free", memory.free_bytes, size, note(`of ${size(memory.limit_bytes)} in all`));
  total("total-rate", rate, whole);
}

let last = { workers: [], contexts: [] };

function show(status) {
  // The coordinator gives the same answer to all who ask within a moment.
  if (status.clock_s === last.clock_s) return;
  const { workers, contexts } = status;
  const seconds = status.clock_s - last.clock_s;
  follow(workers, last.workers, (worker) => `${worker.name} ${worker.pid}`, seconds);
  follow(contexts, last.contexts, (context) => context.id, seconds);
  last = status;
  byId("cluster").textContent = `coordinator ${status.address}`;
  showTotals(status);

  const silent = workers.filter((worker) => !worker.answered);
  const listed = [...silent, ...status.lost_workers, ...workers.filter((each) => each.answered)];
  fill("workers", listed, workerCells, "No worker has joined.");
  const open = new Map(contexts.map((context) => [context.id, context]));
  const cellsOf = (holder) => holderCells(holder, open, status.commands);
  fill("holders", status.holders, cellsOf, "There is no client, and no container.");
  fill("names", status.named_contexts, (named) => nameCells(named, status.commands));
  byId("names-section").hidden = !status.named_contexts.length;
  byId("about-commands").hidden = !contexts.length;
  byId("commands-note").textContent = status.commands_note;

  const unheard = some(silent.map((worker) => worker.name));
  fill("running", status.running, runningCells, !unheard && "Nothing is running.");
  fill("failures", status.failures, failureCells, !unheard && "None.");
  const gaps = { "running-gap": "What runs", "failures-gap": "What has failed lately" };
  for (const [id, what] of Object.entries(gaps)) {
    Object.assign(byId(id), { hidden: !unheard, textContent: `${what} on ${unheard} is unknown.` });
  }
}

function announce(state, headline, problems) {
  // The sentences mark commands with backticks.
  const parts = (text) => text.split("`").map((part, at) => (at % 2 ? code(part) : part));
  update(byId("problems"), problems.map((text) => element("li", "", ...parts(text))));
  if (byId("state").textContent !== headline) byId("state").textContent = headline;
  document.body.dataset.state = state;
  document.title = `${headline} · afield`;
}

let answeredAt = null;

function announceOutage(headline = "The coordinator does not answer") {
  const since = answeredAt && age((Date.now() - answeredAt) / 1000);
  announce("away", headline, since ? [`Everything below is as of ${since} ago.`] : []);
}

async function refresh() {
  // A browser refuses to fetch a URL that has a password in it, but remembers the page's own.
  const url = Object.assign(new URL("status.json", location.href), { username: "", password: "" });
  const askedAt = Date.now();
  const late = setInterval(() => Date.now() - askedAt >= LATE_MS && announceOutage(), POLL_MS);
  let status;
  try {
    const answer = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (answer.status === 401) return announceOutage("The token has changed: reload to enter it");
    status = await answer.json();
  } catch {
    return announceOutage();
  } finally {
    clearInterval(late);
  }
  answeredAt = Date.now();
  show(status);
  announce(status.health, status.problems.length ? "Degraded" : "Healthy", status.problems);
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".command button")) return;
  getSelection().selectAllChildren(target.nextSibling);
  try {
    await navigator.clipboard.writeText(target.nextSibling.textContent);
  } catch {
    // Plain HTTP beyond loopback has no clipboard API.
    if (!document.execCommand("copy")) return;
  }
  target.textContent = "Copied";
});

for (;;) {
  // A tab that nobody is looking at costs the cluster nothing.
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
