// Shows the rows that review.py has packed into the page, and saves what a reviewer decides about them.
// A user's text is only ever put into text nodes.

const PAGE_ROWS = 50;
const STATUSES = {
  "failed and doubtful": ["failed", "doubtful"],
  failed: ["failed"],
  doubtful: ["doubtful"],
  passed: ["passed"],
  all: ["failed", "doubtful", "passed"],
};
// These show as nothing, or turn the text around, so a reviewer could approve what they cannot see.
const INVISIBLE = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ufeff\u{e0001}]/gu;

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const hex = (character) => character.codePointAt(0).toString(16).padStart(4, "0");
const visible = (text) => text.replace(INVISIBLE, (character) => `[U+${hex(character).toUpperCase()}]`);

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: visible(text) });
}

async function unpack() {
  const binary = atob(byId("rows").textContent);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const { output, name, items } = await unpack();

// Decisions. The browser keeps each under its text, so it outlives the tab and is never shown for another text.

const changes = new Map();
let wouldLoseChanges = false;

const storageKey = (item) => JSON.stringify(["keystitch", output, item.text_id || item.id, item.field, item.text]);
const original = ({ text, review, note }) => ({ text, review, note });
const current = (item) => changes.get(item) ?? original(item);
const isEdited = (item) => current(item).text !== item.text;

function restoreChanges() {
  try {
    const stored = { ...localStorage };
    for (const item of Object.keys(stored).length ? items : []) {
      const change = stored[storageKey(item)];
      if (change && change !== JSON.stringify(original(item))) changes.set(item, JSON.parse(change));
    }
  } catch {
    // The browser allows this page no storage.
  }
}

function decide(item, change) {
  const decision = { ...current(item), ...change };
  const isUndone = JSON.stringify(decision) === JSON.stringify(original(item));
  if (isUndone) changes.delete(item);
  else changes.set(item, decision);
  try {
    if (isUndone) localStorage.removeItem(storageKey(item));
    else localStorage.setItem(storageKey(item), JSON.stringify(decision));
  } catch {
    wouldLoseChanges = true;
  }
  byId("saved").hidden = true;
  showChangeCount();
}

function showChangeCount() {
  byId("save").disabled = !changes.size;
  byId("save").textContent = `Save decisions (${count(changes.size)})`;
}

function decisionLine(item) {
  const { text, review, note } = current(item);
  // A failed row's attempt becomes its text only if someone approves it, or edits it and does not reject it.
  const hasText = item.status !== "failed" || review === "approved" || (isEdited(item) && review !== "rejected");
  const names = { text_id: item.text_id || undefined, id: item.id, field: item.field || undefined };
  const line = JSON.stringify({ ...names, text: hasText ? text : null, review, note });
  return line.replace(/[\x85\u2028\u2029]/g, (lineBreak) => `\\u${hex(lineBreak)}`) + "\n";
}

function save() {
  const lines = items.filter((item) => changes.has(item)).map(decisionLine);
  const download = `${name.replace(/\.\w+$/, "")}.decisions.jsonl`;
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download }).click();
  wouldLoseChanges = false;
  byId("saved").hidden = false;
  byId("saved").textContent = `To apply them, run the job again with --update --reviews and the file ${download}.`;
}

// One row.

function markedText(item) {
  const characters = [...item.text];
  const layers = { keyword: item.keyword_spans, "new-word": item.new_word_spans };
  const faults = item.findings.flatMap(([, , spans]) => spans);
  const covers = (spans, at) => spans.some(([start, end]) => start <= at && at < end);
  const edges = [0, characters.length, ...[faults, ...Object.values(layers)].flat(2)];
  const cuts = [...new Set(edges)].sort((a, b) => a - b);
  return cuts.slice(0, -1).map((start, index) => {
    const classes = Object.keys(layers).filter((layer) => covers(layers[layer], start));
    const text = characters.slice(start, cuts[index + 1]).join("");
    return element(covers(faults, start) ? "mark" : "span", classes.join(" "), text);
  });
}

function findingsOf(item) {
  const lines = item.findings.map(([, message]) => element("li", item.status, message));
  const twin = item.twin && items.find((other) => other.id === item.twin && other.field === item.field);
  return twin ? [...lines, element("li", "quiet", `${twin.id}: ${twin.text}`)] : lines;
}

function article(item) {
  const row = byId("item").content.firstElementChild.cloneNode(true);
  const part = (selector) => row.querySelector(selector);
  const [editor, note] = [part("textarea"), part(".note")];
  const buttons = { approved: part(".approve"), rejected: part(".reject") };

  function refresh() {
    const { text, review } = current(item);
    part(".text").replaceChildren(...(isEdited(item) ? [element("span", "", text)] : markedText(item)));
    part(".length").textContent = [
      isEdited(item) ? "edited, and checked at the next update" : item.status === "failed" && text && "best attempt",
      text && `${count([...text].length)} characters`,
    ].filter(Boolean).join(", ");
    part(".edit").textContent = editor.hidden ? "Edit" : "Done";
    part(".text").hidden = !editor.hidden;
    buttons.approved.disabled = !text.trim() && review !== "approved";
    for (const verdict in buttons) buttons[verdict].setAttribute("aria-pressed", review === verdict);
  }

  function change(values) {
    decide(item, values);
    refresh();
  }

  part(".id").append(...[item.id, item.field && ` · ${item.field}`].map((text) => element("bdi", "", text)));
  part(".request").append(...item.request.map(([label, value]) => element("li", "", `${label}: ${value}`)));
  part(".facts").textContent = visible(item.facts);
  part(".status").replaceWith(element("span", `status ${item.status}`, item.status));
  part(".findings").append(...findingsOf(item));
  [editor.value, note.value] = [current(item).text, current(item).note];
  for (const verdict in buttons) {
    buttons[verdict].onclick = () => change({ review: current(item).review === verdict ? "" : verdict });
  }
  editor.oninput = () => change({ text: editor.value });
  note.oninput = () => change({ note: note.value });
  part(".edit").onclick = () => {
    editor.hidden = !editor.hidden;
    refresh();
    editor.focus();
  };
  refresh();
  return row;
}

// Filters and pages.

let matching = [];
let first = 0;

function hasVerdict(item, verdict) {
  if (verdict === "edited") return isEdited(item);
  return verdict === "undecided" ? !current(item).review && !isEdited(item) : current(item).review === verdict;
}

function contains(item, search) {
  item.searched ??= [item.id, item.text, item.facts, item.request, item.findings.map((one) => one[1])]
    .join("\n")
    .toLowerCase();
  const change = changes.get(item);
  return item.searched.includes(search) || (change && `${change.text}\n${change.note}`.toLowerCase().includes(search));
}

function showPage(start) {
  first = start;
  const shown = matching.slice(first, first + PAGE_ROWS);
  byId("items").replaceChildren(...shown.map(article));
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE_ROWS >= matching.length;
  byId("range").textContent = shown.length
    ? `Rows ${count(first + 1)} to ${count(first + shown.length)} of ${count(matching.length)}`
    : "No row matches these filters.";
}

function filter() {
  const [status, cause, field, verdict] = ["status", "cause", "field", "verdict"].map((id) => byId(id).value);
  const search = byId("search").value.trim().toLowerCase();
  matching = items.filter(
    (item) =>
      STATUSES[status].includes(item.status) &&
      (!cause || item.findings.some(([own]) => own === cause)) &&
      (!field || item.field === field) &&
      (!verdict || hasVerdict(item, verdict)) &&
      (!search || contains(item, search)),
  );
  if (status !== "all") matching.sort((a, b) => (b.status === "failed") - (a.status === "failed"));
  showPage(0);
}

function tally(valuesOf) {
  const counts = new Map();
  for (const item of items) for (const value of new Set(valuesOf(item))) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

function offer(id, counts) {
  const options = [...counts].map(([value, rows]) => new Option(`${visible(value)} (${count(rows)})`, value));
  byId(id).append(...(id === "status" ? [] : [new Option("any", "")]), ...options);
  byId(id).parentElement.hidden = !counts.size;
}

const byStatus = tally((item) => [item.status]);
const rowsWith = (statuses) => statuses.reduce((sum, status) => sum + (byStatus.get(status) ?? 0), 0);
const [failed, doubtful, passed] = STATUSES.all.map((status) => count(rowsWith([status])));
byId("summary").textContent = `Texts on this page: ${failed} failed, ${doubtful} doubtful and ${passed} passed.`;
offer("status", new Map(Object.entries(STATUSES).map(([label, statuses]) => [label, rowsWith(statuses)])));
offer("cause", tally((item) => item.findings.map(([cause]) => cause)));
offer("field", tally((item) => (item.field ? [item.field] : [])));
if (!rowsWith(["failed", "doubtful"])) byId("status").value = "all";

byId("filters").oninput = filter;
byId("save").onclick = save;
for (const [id, step] of [["previous", -PAGE_ROWS], ["next", PAGE_ROWS]]) {
  byId(id).onclick = () => {
    showPage(first + step);
    byId("review").scrollIntoView();
  };
}
addEventListener("beforeunload", (event) => wouldLoseChanges && event.preventDefault());
restoreChanges();
showChangeCount();
filter();
