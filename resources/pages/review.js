// The review page. nbs/reporting/80_review_page describes the data that it reads.
// Text reaches the document only as text nodes, never as markup.

const $ = (id) => document.getElementById(id);
const number = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** An element. Children that are false, null or empty are left out. */
function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

/** Like replaceChildren, for more children than a call has room for arguments. */
function fill(parent, children) {
  const fragment = new DocumentFragment();
  for (const child of children) fragment.append(child);
  parent.replaceChildren(fragment);
}

const page = JSON.parse($("page").textContent);
const notes = Array.from(document.querySelectorAll("script.note"), (script, place) => {
  script.remove();
  return Object.assign(JSON.parse(script.textContent), { place });
});
const textOf = (note) => note.pieces.map(([words]) => words).join("");
const lookOf = (card) => page.statuses[card.status]?.look ?? "added";

// ---------------------------------------------------------------------------------------------------------------------
// Decisions. A note's review holds codes and nothing else, because it goes into the browser's storage.
// `choices` maps a card's code to the code that stands in its place: itself if accepted, and null if rejected.

const UNTOUCHED = Object.freeze({ choices: {}, added: [], first: null, done: false });
const UNDO_STEPS = 200;
const reviews = new Map(); // by the note's place in the page
let steps = []; // [place, the review before, the code in hand], the latest last

const reviewOf = (note) => reviews.get(note.place) ?? UNTOUCHED;
const isDecided = (note, card) => card.code in reviewOf(note).choices;
const isOpen = (note, card) => ["doubtful", "disputed"].includes(lookOf(card)) && !isDecided(note, card);
const openCards = (note) => note.cards.filter((card) => isOpen(note, card));
const cardsOf = (note) => [...note.cards, ...reviewOf(note).added.map((code) => ({ code, status: "added", quotes: [] }))];

/** The code that a card puts on the chart, or null. */
function standing(note, card) {
  if (isDecided(note, card)) return reviewOf(note).choices[card.code];
  return lookOf(card) === "suggested" ? null : card.code;
}

/** A note's codes as they would be exported: the first-listed one, then the rest in their given order. */
function chartOf(note) {
  const given = cardsOf(note).toSorted((a, b) => (a.rank ?? note.cards.length) - (b.rank ?? note.cards.length));
  const first = given.filter((card) => card.code === reviewOf(note).first);
  return [...new Set([...first, ...given].map((card) => standing(note, card)).filter(Boolean))];
}

// ---------------------------------------------------------------------------------------------------------------------
// Storage. All local files can share one localStorage, so each key starts with the fingerprint of this page's notes.

const PREFIX = `icd-hier-review-1:${page.fingerprint}:`;
const unsaved = new Map(); // what storage has refused so far
let isExported = true;

function warn(text) {
  $("warning").textContent = text;
  $("warning").hidden = !text;
}

/** Store a value, or remove it if it is null. What failed before is tried again. */
function store(name, value) {
  unsaved.set(name, value);
  try {
    for (const [key, held] of unsaved) {
      if (held === null) localStorage.removeItem(PREFIX + key);
      else localStorage.setItem(PREFIX + key, JSON.stringify(held));
      unsaved.delete(key);
    }
    warn("");
  } catch (error) {
    warnOfStorage(error);
  }
}

function warnOfStorage(error) {
  const cause = error.name === "QuotaExceededError" ? "full" : "blocked";
  warn(`Decisions are not being saved: this browser's storage is ${cause}. Export before you close or reload the page.`);
}

const isCode = (code) => typeof code === "string";
const isReview = (review) =>
  typeof review.done === "boolean" &&
  review.added.every(isCode) &&
  Object.values(review.choices).every((code) => code === null || isCode(code));

/** Take in one stored entry: at the start, or when another tab has changed it. */
function restore(key, json) {
  const name = key.slice(PREFIX.length);
  try {
    const value = JSON.parse(json);
    if (name === "undo") steps = (value ?? []).filter(([place, review]) => notes[place] && isReview(review));
    else if (value === null) reviews.delete(Number(name));
    else if (isReview(value)) reviews.set(Number(name), value);
    else throw new TypeError("Not a review");
  } catch {
    warn("Some saved decisions could not be read. Their notes are back among those to review.");
  }
}

function restoreAll() {
  try {
    for (const key of Object.keys(localStorage)) if (key.startsWith(PREFIX)) restore(key, localStorage.getItem(key));
  } catch (error) {
    warnOfStorage(error);
  }
}

function keep(place, review) {
  reviews.set(place, review);
  isExported = false;
  store(place, review);
  store("undo", steps);
}

// ---------------------------------------------------------------------------------------------------------------------
// The export. Python has already guarded the cells that a spreadsheet would run: see `guard` and `cells`.

function exportedTable(done) {
  // The readers take a blank patient or date, but no blank split.
  const isKnown = (name) => done[name === "split" ? "every" : "some"]((note) => note.cells[name]);
  const extra = ["patient_id", "date", "split"].filter(isKnown);
  const rows = done.map((note) => [
    note.cells.note_id,
    note.guard + textOf(note),
    [...chartOf(note), ...note.procedures].join(";"),
    ...extra.map((name) => note.cells[name] ?? ""),
    "true", // tells the readers that an empty list of codes is a decision
  ]);
  const lines = rows.map((row) => row.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",") + "\r\n");
  // Without the byte order mark, Excel does not read the file as UTF-8.
  return new Blob(["\ufeff", ["note_id", "text", "codes", ...extra, "reviewed"].join(","), "\r\n", ...lines], { type: "text/csv" });
}

function download() {
  const done = notes.filter((note) => reviewOf(note).done);
  if (!done.length) return say("Nothing to export yet. Mark a note reviewed first.");
  const address = URL.createObjectURL(exportedTable(done));
  make("a", { href: address, download: "reviewed.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
  const left = notes.filter((note) => !reviewOf(note).done);
  isExported = !left.some((note) => reviews.has(note.place));
  say(`Exported ${counted(done.length, "reviewed note")}.` + (left.length ? ` Left out ${number(left.length)} not yet reviewed.` : ""));
}

// ---------------------------------------------------------------------------------------------------------------------
// The billable codes. They are unpacked when first needed, so they cost the opening of the page nothing.

const MATCHES_SHOWN = 60;
const SIDES = ["left", "right", "bilateral"];
const wordsOf = (text) => text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
// With a space round each word. "Gastro-esophageal" is there both as two words and as one.
const spaced = (text) => ` ${wordsOf(text.includes("-") ? `${text} ${text.replaceAll("-", "")}` : text).join(" ")} `;
let codeBook = null;
let unpacking = null;

async function unpack() {
  const bytes = Uint8Array.from(atob(page.codeList), (character) => character.charCodeAt(0));
  const list = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  codeBook = {
    ...list,
    abbreviations: new Map(Object.entries(list.abbreviations)),
    shortNames: new Map(Object.entries(list.shortNames)),
    titleOf: new Map(list.codes.map((code, row) => [code, list.titles[row]])),
    names: [],
  };
}
const openCodeBook = () => (unpacking ??= unpack());

/** The title of a code that the reviewer chose. After a reload it comes a moment late. */
function titleOf(code) {
  if (!codeBook) openCodeBook().then(drawCodes);
  return codeBook?.titleOf.get(code) ?? "";
}

/** A code's title, and the other words for it and for the codes above it. */
function nameAt(row) {
  const { codes, titles, terms, names } = codeBook;
  if (!names[row]) {
    const family = new Set([3, 5, 6, 7, 8].map((end) => codes[row].slice(0, end)));
    names[row] = `${spaced(titles[row])}${[...family].map((code) => terms[code] ?? "").join(" ")} `;
  }
  return names[row];
}

/** The billable codes of a release that start with `query`, or else those whose names have all of its words. */
function findCodes(query, release) {
  const { codes, titles, common, billable, abbreviations, shortNames } = codeBook;
  const rows = [...codes.keys()].filter((row) => billable[release][row] === "1");
  const start = query.trim().toUpperCase().replace(".", "");
  const byCode = /^[A-Z]\w*$/.test(start) ? rows.filter((row) => codes[row].replace(".", "").startsWith(start)) : [];
  const typed = wordsOf(query);
  if (byCode.length || !typed.length) return byCode;

  // Each word may be the start of a word, or an abbreviation of several.
  const wanted = typed.map((word) => [[word], ...(abbreviations.get(word) ?? []).map(wordsOf)]);
  const hasAll = (name, end) => wanted.every((senses) => senses.some((words) => words.every((word) => name.includes(` ${word}${end}`))));
  const phrase = wanted.flatMap((senses) => senses[1] ?? senses[0]).filter((word) => !SIDES.includes(word));
  const named = shortNames.get(phrase.toSorted().join(" ")) ?? [];
  const scored = [];
  for (const row of rows) {
    if (!hasAll(nameAt(row), "")) continue;
    const title = spaced(titles[row]);
    // A code of that very name first, and then the common ones. Whole words beat the starts of words, the title beats
    // other names, and short beats long. Length leaves out the encounter, or "sequela" would beat "initial encounter".
    const isNamed = named.some((code) => codes[row].startsWith(code));
    const length = titles[row].replace(/, (initial|subsequent|sequela).*/, "").length;
    const fit = 2 * hasAll(nameAt(row), " ") + hasAll(title, "") + hasAll(title, " ") - length / 80;
    scored.push([row, 6 * isNamed + Number(common[row]) + fit]);
  }
  return scored.sort((a, b) => b[1] - a[1]).map(([row]) => row);
}

// ---------------------------------------------------------------------------------------------------------------------
// The worklist

const ROWS_AT_ONCE = 100;
const byDoubt = notes.toSorted((a, b) => b.doubt - a.doubt);
let listed = [];
let statusFilter = null;
let note = null; // the one on show
let card = null; // the code in hand

const sign = (status) => make("i", { class: "sign", "aria-hidden": true }, page.statuses[status]?.sign ?? "+");

function searchable(note) {
  const codes = note.cards.flatMap(({ code, title, better }) => [code, code.replace(".", ""), title, better?.code]);
  note.searchable ??= [note.id, ...Object.values(note.about), ...codes, textOf(note)].join(" ").toLowerCase();
  return note.searchable;
}

function filterNotes() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const show = $("show").value;
  const has = (note, word) => searchable(note).includes(word) || (reviews.has(note.place) && chartOf(note).includes(word.toUpperCase()));
  listed = ($("order").value === "doubt" ? byDoubt : notes).filter(
    (note) =>
      (show === "all" || reviewOf(note).done === (show === "done")) &&
      (!statusFilter || note.cards.some((card) => card.status === statusFilter)) &&
      words.every((word) => has(note, word)),
  );
  for (const button of $("legend").querySelectorAll("button")) button.ariaPressed = button.dataset.status === statusFilter;
  $("listed").textContent = listed.length < notes.length ? `${number(listed.length)} of ${counted(notes.length, "note")} match` : counted(notes.length, "note");
  $("rows").replaceChildren();
  $("scroller").scrollTop = 0;
  drawRows(ROWS_AT_ONCE);
}

function row(each) {
  const left = each.cards.filter((card) => lookOf(card) !== "sure" && !isDecided(each, card));
  const groups = Object.entries(page.statuses).flatMap(([name, { look, label }]) => {
    const count = left.filter((card) => card.status === name).length;
    return count ? make("span", { class: look, role: "img", "aria-label": `${count} ${label}`, title: `${count} ${label}` }, sign(name), String(count)) : [];
  });
  const state = reviewOf(each).done ? [make("span", { class: "reviewed" }, "✓ Reviewed")] : groups;
  const isCurrent = each === note;
  const button = make(
    "button",
    { class: "row", "data-place": each.place, "aria-current": isCurrent, tabindex: isCurrent ? 0 : -1 },
    make("b", {}, each.id),
    make("span", { class: "counts" }, ...state, !state.length && (each.cards.length ? "no doubts" : "no codes")),
    make("small", {}, each.cards[0] ? (each.cards.find((card) => card.rank === 0).title || each.cards[0].code) : textOf(each).slice(0, 80)),
  );
  return make("li", {}, button);
}

/** Draw the worklist up to its row `count`. The rest waits until it is scrolled to. */
function drawRows(count) {
  for (const each of listed.slice($("rows").children.length, count)) $("rows").append(row(each));
  $("more").hidden = $("rows").children.length === listed.length;
}

function redrawRow(each) {
  $("rows").querySelector(`[data-place="${each?.place}"]`)?.parentElement.replaceWith(row(each));
}

function drawProgress() {
  const done = notes.filter((each) => reviewOf(each).done).length;
  $("progress-text").replaceChildren(make("b", {}, number(done)), ` of ${counted(notes.length, "note")} reviewed`);
  Object.assign($("progress"), { max: notes.length || 1, value: done });
  $("undo").disabled = !steps.length;
}

function drawCounts() {
  const counts = {};
  for (const each of notes) for (const { status } of each.cards) counts[status] = (counts[status] ?? 0) + 1;
  for (const button of $("legend").querySelectorAll("button")) {
    button.querySelector("b").textContent = number(counts[button.dataset.status] ?? 0);
    button.disabled = !counts[button.dataset.status];
  }
  $("set-aside").hidden = !page.setAside.length;
  $("set-aside").firstChild.textContent = `${number(page.setAside.length)} set aside`;
  fill($("set-aside").lastChild, page.setAside.map(([place, reason]) => make("li", {}, make("b", {}, place), reason)));
}

// ---------------------------------------------------------------------------------------------------------------------
// One note, beside its codes

const QUOTES_SHOWN = 3; // the rest are still marked in the text
let marks = []; // [element, the cards that its words support]
let wordsSeen = 0;
const isInHand = (each) => each.code === card?.code;
const codeLabel = (code, look = "") => make("span", { class: `code ${look}` }, code);

function drawText() {
  marks = [];
  const pieces = note.pieces.map(([given, places]) => {
    const words = given.replace(/\r(?!\n)/g, "\n"); // a browser does not break the line at a lone CR
    if (!places.length) return words;
    const cards = places.map((place) => note.cards[place]);
    const mark = make("mark", { tabindex: 0, role: "button", title: cards.map(({ code, title }) => `${code} ${title}`).join("\n") }, words);
    // Words that several codes share give the next of them at each click.
    mark.onclick = () => choose(cards[(cards.findIndex(isInHand) + 1) % cards.length], { toWords: false });
    mark.onkeydown = (event) => event.key === "Enter" && mark.click();
    marks.push([mark, cards]);
    return mark;
  });
  fill($("text"), pieces);
  $("text").scrollTop = 0;
}

function decisionOn(each) {
  const code = standing(note, each);
  if (!isDecided(note, each)) return null;
  if (code === null) return "✕ Rejected";
  if (code === each.code) return each.better ? `✓ Kept ${code}` : "✓ Accepted";
  return `✓ Replaced by ${code}` + (code === each.better?.code ? "" : `: ${titleOf(code)}`);
}

function buttonsFor(each) {
  const button = (action, label, key) => make("button", { "data-do": action }, `${label} `, make("kbd", {}, key));
  const code = standing(note, each);
  return make(
    "div",
    { class: "actions" },
    each.better && button("better", `Use ${each.better.code}`, "B"),
    button("accept", each.better ? `Keep ${each.code}` : "Accept", "A"),
    button("reject", "Reject", "R"),
    button("replace", "Replace", "C"),
    code && code !== chartOf(note)[0] && button("first", "First", "F"),
  );
}

function cardElement(each, isFirst) {
  const { better, quotes, status } = each;
  const code = standing(note, each);
  const own = codeLabel(each.code, code && code !== each.code ? "was" : "");
  const label = [page.statuses[status]?.label ?? "added by you", each.probability].filter(Boolean).join(" · ");
  const decision = decisionOn(each);
  const element = make(
    "li",
    { class: `card ${lookOf(each)} ${decision ? (code ? "kept" : "dropped") : ""}`, "data-code": each.code, "aria-current": isInHand(each), tabindex: isInHand(each) ? 0 : -1 },
    make(
      "header",
      {},
      make("span", { class: "name" }, ...(better ? ["charted ", own, ", better ", codeLabel(better.code)] : [own])),
      isFirst && make("span", { class: "first" }, "first"),
      make("span", { class: "status" }, sign(status), label),
    ),
    make("p", { class: "title" }, each.title ?? titleOf(each.code)),
    better && make("p", { class: "title" }, "→ ", make("b", {}, better.title)),
    each.reason && make("p", { class: "reason" }, each.rule && make("b", {}, `${each.rule}: `), each.reason),
    quotes.length && make("p", { class: "quotes" }, ...quotes.slice(0, QUOTES_SHOWN).map((quote) => make("q", {}, quote)), quotes.length > QUOTES_SHOWN && "…"),
    decision && make("p", { class: "decision" }, decision),
    isInHand(each) && buttonsFor(each),
  );
  element.onclick = (event) => {
    if (event.target.closest("button") || !getSelection().isCollapsed) return;
    if (isInHand(each)) showWords(wordsSeen + 1);
    else choose(each);
  };
  return element;
}

function drawCodes() {
  const cards = cardsOf(note);
  const chart = chartOf(note);
  const open = openCards(note);
  const { done } = reviewOf(note);
  const hadFocus = $("cards").contains(document.activeElement);
  const first = cards.find((each) => standing(note, each) === chart[0]);
  card = cards.find(isInHand) ?? cards[0] ?? null;
  fill($("cards"), cards.map((each) => cardElement(each, each === first)));
  if (!cards.length) $("cards").append(make("li", { class: "empty" }, "No code was found. Add any that the note supports."));
  if (hadFocus) focusCard();

  const isDropped = (each) => isDecided(note, each) && !standing(note, each);
  for (const [mark, own] of marks) {
    const shown = own.find(isInHand) ?? own.find((each) => !isDropped(each)) ?? own[0];
    mark.className = `${lookOf(shown)} ${isInHand(shown) ? "chosen" : ""} ${own.every(isDropped) ? "dropped" : ""}`;
  }
  $("to-decide").textContent = done ? "✓ Reviewed" : open.length ? `${open.length} to decide` : "Ready";
  $("to-decide").className = done ? "reviewed" : "";
  $("accept-rest").hidden = !open.some((each) => lookOf(each) === "doubtful");
  $("outcome").replaceChildren(open.length ? "So far: " : "To export: ", chart.length ? codeLabel(chart.join(" ")) : "no codes");
  $("finish").classList.toggle("waiting", open.length > 0);
  $("finish").hidden = done;
  $("reopen").hidden = !done;
}

function focusCard() {
  const element = $("cards").querySelector('[aria-current="true"]');
  if (!element) document.activeElement.blur();
  element?.focus({ preventScroll: true });
  element?.scrollIntoView({ block: "nearest" });
}

/** Scroll to one of the places where the code in hand has its words. */
function showWords(turn) {
  const own = marks.filter(([, cards]) => cards.some(isInHand));
  // Another code's words can cut one quote into several marks.
  const starts = own.filter(([mark], at) => mark.previousSibling !== own[at - 1]?.[0]);
  wordsSeen = turn;
  starts[turn % starts.length]?.[0].scrollIntoView({ block: "center" });
}

function choose(each, { toWords = true } = {}) {
  card = each ?? null;
  drawCodes();
  focusCard();
  if (toWords) showWords(0);
}

function showNote(next, code) {
  const before = note;
  note = next;
  drawRows(listed.indexOf(note) + 2);
  [before, note].forEach(redrawRow);
  $("rows").querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest" });
  const { patient_id: patient, date } = note.about;
  $("note-id").textContent = note.id;
  $("note-about").textContent = [patient && `Patient ${patient}`, date, note.caption].filter(Boolean).join(" · ");
  drawText();
  choose(cardsOf(note).find((each) => each.code === code) ?? openCards(note)[0] ?? note.cards[0]);
}

function openNote(next, code) {
  if (!next) return;
  document.body.dataset.view = "note";
  showNote(next, code);
}

let messageTimer;
function say(text) {
  $("message").textContent = text;
  clearTimeout(messageTimer);
  messageTimer = setTimeout(() => $("message").replaceChildren(), 4000);
}

// ---------------------------------------------------------------------------------------------------------------------
// What the reviewer does

/** Change the review of the note on show, as one step that can be undone. */
function change(changes) {
  const before = reviewOf(note);
  const after = { ...before, ...changes };
  if (JSON.stringify(after) === JSON.stringify(before)) return;
  steps = [...steps, [note.place, before, card?.code]].slice(-UNDO_STEPS);
  keep(note.place, after);
  redrawRow(note);
  drawProgress();
}

/** Put `code` in the place of the code in hand, and go on to the next that waits for a decision. */
function decide(code) {
  if (!card) return;
  change({ choices: { ...reviewOf(note).choices, [card.code]: code } });
  const at = note.cards.findIndex(isInHand);
  const ahead = note.cards.slice(at + 1).filter((each) => lookOf(each) !== "sure" && !isDecided(note, each));
  choose(ahead[0] ?? openCards(note)[0] ?? card);
}

function addCode(code) {
  const { added, choices } = reviewOf(note);
  const isKnown = cardsOf(note).some((each) => each.code === code);
  change(isKnown ? { choices: { ...choices, [code]: code } } : { added: [...added, code] });
  choose(cardsOf(note).find((each) => each.code === code));
}

function finish() {
  const open = openCards(note);
  if (open.length) {
    choose(open[0]);
    return say(`Decide ${counted(open.length, "more code")} first.`);
  }
  change({ done: true });
  const at = listed.indexOf(note);
  const next = [...listed.slice(at + 1), ...listed].find((each) => !reviewOf(each).done);
  say(`${note.id} is reviewed.` + (next ? "" : " That was the last in this list. Export when you are ready."));
  if ($("show").value !== "all") filterNotes();
  if (next) openNote(next);
  else choose(card);
}

function undo() {
  if (!steps.length) return say("Nothing to undo.");
  const [place, before, code] = steps.pop();
  keep(place, before);
  drawProgress();
  if ($("show").value !== "all") filterNotes();
  openNote(notes[place], code);
  say(`Undid the last step in ${note.id}.`);
}

function forget() {
  if (!confirm("Forget every decision made on this page? This cannot be undone.")) return;
  for (const name of [...reviews.keys(), "undo"]) store(name, null);
  reviews.clear();
  steps = [];
  $("help").close();
  drawAll();
}

let onFound = null;
let matches = [];
let highlighted = 0;

async function openFinder(title, query, then) {
  onFound = then;
  $("finder-title").textContent = title;
  $("query").value = query;
  $("matches").replaceChildren();
  $("found").textContent = "Opening the list of codes…";
  $("finder").showModal();
  $("query").select();
  await drawMatches();
}

async function drawMatches() {
  await openCodeBook();
  const query = $("query").value;
  const rows = findCodes(query, note.release).filter((at) => onFound !== decide || codeBook.codes[at] !== card.code);
  matches = rows.slice(0, MATCHES_SHOWN).map((at) => codeBook.codes[at]);
  $("matches").replaceChildren(
    ...matches.map((code, at) => make("li", { id: `match-${at}`, role: "option", "data-code": code }, codeLabel(code), make("span", {}, titleOf(code)))),
  );
  const cut = rows.length > matches.length ? `The first ${matches.length} of ` : "";
  $("found").textContent = query.trim()
    ? `${cut}${rows.length ? counted(rows.length, "billable code") : "No billable code matches"} in ${note.release}.`
    : `Searches the billable codes of ${note.release}.`;
  highlight(0);
}

function highlight(at) {
  highlighted = Math.max(0, Math.min(at, matches.length - 1));
  for (const [place, item] of [...$("matches").children].entries()) item.ariaSelected = place === highlighted;
  $("query").setAttribute("aria-activedescendant", `match-${highlighted}`);
  $("matches").children[highlighted]?.scrollIntoView({ block: "nearest" });
}

function pick(code) {
  if (!code || !$("finder").open) return;
  $("finder").close();
  onFound(code);
}

const moveCode = (step) => choose(cardsOf(note)[cardsOf(note).findIndex(isInHand) + step] ?? card);
const moveNote = (step) => openNote(listed[listed.indexOf(note) + step]);

const pageActions = {
  undo,
  forget,
  export: download,
  help: () => $("help").showModal(),
  close: () => document.querySelector("dialog[open]").close(),
  more: () => drawRows($("rows").children.length + ROWS_AT_ONCE),
  list() {
    document.body.dataset.view = "list";
    $("rows").querySelector('[aria-current="true"]')?.focus();
  },
  search() {
    document.body.dataset.view = "list";
    $("search").focus();
    $("search").select();
  },
};

const noteActions = {
  finish,
  nextCode: () => moveCode(1),
  previousCode: () => moveCode(-1),
  nextNote: () => moveNote(1),
  previousNote: () => moveNote(-1),
  words: () => showWords(wordsSeen + 1),
  text: () => $("text").focus(),
  codes: focusCard,
  accept: () => decide(card?.code),
  reject: () => decide(null),
  better: () => card?.better && decide(card.better.code),
  // The search starts among the code's siblings, or on the words that are selected in the note.
  replace: () => card && openFinder(`Replace ${card.code}`, card.code.slice(0, Math.max(3, Math.min(5, card.code.length - 1))), decide),
  add: () => openFinder("Add a code", getSelection().toString().trim().slice(0, 80), addCode),
  acceptRest() {
    const rest = openCards(note).filter((each) => lookOf(each) === "doubtful");
    change({ choices: { ...reviewOf(note).choices, ...Object.fromEntries(rest.map(({ code }) => [code, code])) } });
    choose(openCards(note)[0] ?? card);
  },
  first() {
    if (!card || !standing(note, card)) return say("Only a code that stands can be listed first. Accept it first.");
    change({ first: card.code });
    choose(card);
  },
  reopen() {
    change({ done: false });
    choose(card);
  },
};

const KEYS = {
  ArrowDown: "nextCode", j: "nextCode", ArrowUp: "previousCode", k: "previousCode",
  ArrowRight: "nextNote", l: "nextNote", ArrowLeft: "previousNote", h: "previousNote",
  a: "accept", A: "acceptRest", r: "reject", b: "better", c: "replace", n: "add", f: "first", w: "words", t: "text",
  d: "finish", o: "reopen", u: "undo", e: "export", "/": "search", "?": "help", Escape: "codes",
};

function act(name) {
  if (name in pageActions) pageActions[name]();
  else if (note && $("codes").checkVisibility()) noteActions[name]();
  else openNote(note); // on a narrow screen, no key decides on a note that is out of sight
}

// ---------------------------------------------------------------------------------------------------------------------
// Events, and the start

document.addEventListener("keydown", (event) => {
  if (document.querySelector("dialog[open]") || event.target.matches("input, select") || event.altKey) return;
  const isCommand = event.ctrlKey || event.metaKey;
  // Caps Lock must not turn "accept" into "accept the rest".
  const key = event.key.length === 1 ? event.key[event.shiftKey ? "toUpperCase" : "toLowerCase"]() : event.key;
  const name = isCommand ? key === "z" && "undo" : KEYS[key];
  if (!name || (event.target === $("text") && /^Arrow(Up|Down)/.test(key))) return;
  event.preventDefault();
  // A key that is held down may move about, but must not decide on codes that nobody has seen.
  if (!event.repeat || /^(next|previous)/.test(name)) act(name);
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  const { do: name, place, status } = button?.dataset ?? {};
  // A double click's second half would land on the next code or note.
  if (name && (event.detail < 2 || /^(next|previous|undo)/.test(name))) act(name);
  if (place) openNote(notes[place]);
  if (status) {
    statusFilter = statusFilter === status ? null : status;
    filterNotes();
  }
});

$("filters").oninput = filterNotes;
$("filters").onkeydown = (event) => {
  if (event.target === $("search") && ["Enter", "ArrowDown"].includes(event.key)) openNote(listed[0]);
  else if (event.key === "Escape" && !(event.target === $("search") && $("search").value)) openNote(note);
  else return;
  event.preventDefault();
  event.stopPropagation();
};
$("query").oninput = drawMatches;
$("query").onkeydown = async (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
  if (step === undefined) return;
  event.preventDefault();
  await openCodeBook(); // a quick typist can be here before the matches are
  if (step) highlight(highlighted + step);
  else pick(matches[highlighted]);
};
$("matches").onclick = (event) => pick(event.target.closest("li")?.dataset.code);
new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && pageActions.more()).observe($("more"));

addEventListener("storage", ({ key, newValue }) => {
  if (!key?.startsWith(PREFIX)) return;
  restore(key, newValue);
  drawProgress();
  redrawRow(notes[key.slice(PREFIX.length)]);
  drawCodes();
});
addEventListener("beforeunload", (event) => {
  if (unsaved.size && !isExported) event.preventDefault();
});

function drawAll() {
  drawProgress();
  filterNotes();
  if (notes.length) showNote(listed.find((each) => !reviewOf(each).done) ?? listed[0] ?? note);
}

$("loading").remove();
document.querySelector("main").hidden = false;
$("note").hidden = $("codes").hidden = !notes.length;
$("set-aside").open = !notes.length;
restoreAll();
drawCounts();
drawAll();
