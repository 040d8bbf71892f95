// The questions page: one point at a time, in the order in which they were drawn.

const byId = (id) => document.getElementById(id);
const { code, columns, questions, views } = JSON.parse(byId("data").textContent);
const pictures = JSON.parse(byId("pictures").textContent);

const STORE = `seg-uncertainty answers ${code}`;
// U, V and Z are taken.
const CLASS_KEYS = "1234567890qwertyiopasdfghjkl";
const SEARCH_FROM = 13; // classes
const CLOSE_SPAN = 129; // source pixels across the close view, before any zoom
const MOST_ZOOM = 8;

// The answers to the first questions, in their order. The next question is the one after them.
let answers = [];
let zoom = 1.5;
let slice = 0;
let isUnsaved = false;

const classButtons = [...byId("classes").children];
const current = () => questions[answers.length];

function load() {
  try {
    const stored = JSON.parse(localStorage.getItem(STORE));
    answers = Array.isArray(stored) ? stored.map(String) : [];
  } catch {
    byId("unsaved").hidden = false;
  }
  showQuestion();
}

function change(changed) {
  answers = changed;
  try {
    localStorage.setItem(STORE, JSON.stringify(answers));
  } catch {
    byId("unsaved").hidden = false;
    isUnsaved = true;
  }
  showQuestion();
}

function answer(word) {
  if (current()) change([...answers, word]);
}

function showQuestion() {
  const question = current();
  const answered = Math.min(answers.length, questions.length);
  byId("progress").textContent = `${answered} of ${questions.length} answered`;
  byId("question").hidden = !question;
  byId("done").hidden = Boolean(question);
  for (const id of ["undo", "download", "clear"]) byId(id).disabled = !answered;
  for (const button of byId("tools").querySelectorAll("[data-answer], [id^=zoom]")) button.hidden = !question;
  byId("search").value = "";
  filterClasses();
  slice = question?.z;
  draw();
  // The next pictures are decoded while this question is being thought about.
  const next = views[questions[answers.length + 1]?.id];
  if (next) for (const { first } of [next.close, next.wide]) new Image().src = pictureUrl(first);
}

function pictureUrl(number) {
  return `data:image/jpeg;base64,${pictures[number]}`;
}

function draw() {
  const question = current();
  const view = views[question?.id];
  byId("slice-up").hidden = byId("slice-down").hidden = !view?.slices;
  if (!question) return;
  byId("panes").hidden = !view;
  byId("no-picture").hidden = Boolean(view);
  const position = ["x", "y", "z"].filter((axis) => axis in question).map((axis) => `${axis} ${question[axis]}`);
  const isElsewhere = slice !== question.z;
  const shown = isElsewhere ? `Showing slice ${slice}, not the pixel's own · ` : "";
  byId("where").textContent = `${shown}${position.join(", ")} · ${question.name}`;
  if (!view) return;

  const close = byId("close");
  close.classList.toggle("elsewhere", isElsewhere);
  const closeScale = (zoom * Math.min(close.clientWidth, close.clientHeight)) / CLOSE_SPAN;
  const middle = view.close.at.map((at) => at + 0.5);
  drawPane(close, view.close, view.slices ? slice - view.slices[0] : 0, closeScale, view.aspect, middle);

  const wide = byId("wide");
  const [width, height] = view.wide.size;
  const wideScale = Math.min(wide.clientWidth / width, wide.clientHeight / (height * view.aspect));
  drawPane(wide, view.wide, 0, wideScale, view.aspect, [width / 2, height / 2]);
}

// `scale` is in screen pixels for each of the source's, and `middle` is the place that the pane centres on.
function drawPane(pane, { first, size, at }, offset, scale, aspect, middle) {
  const [image, marker] = pane.children;
  const scales = [scale, scale * aspect];
  const corner = [pane.clientWidth, pane.clientHeight].map((room, axis) => room / 2 - middle[axis] * scales[axis]);
  const [left, top] = corner.map((each) => `${each}px`);
  const [width, height] = size.map((side, axis) => `${side * scales[axis]}px`);
  image.src = pictureUrl(first + offset);
  Object.assign(image.style, { left, top, width, height });
  [marker.style.left, marker.style.top] = at.map((each, axis) => `${corner[axis] + (each + 0.5) * scales[axis]}px`);
  marker.style.setProperty("--pixel", `${Math.max(...scales)}px`);
}

function zoomBy(factor) {
  zoom = Math.min(Math.max(zoom * factor, 1), MOST_ZOOM);
  draw();
}

function stepSlice(step) {
  const [start, stop] = views[current().id].slices;
  slice = Math.min(Math.max(slice + step, start), stop - 1);
  draw();
}

// Returns the classes that match, with those first whose names start with the text.
function filterClasses() {
  const text = byId("search").value.trim().toLowerCase();
  const nameOf = (button) => button.dataset.answer.toLowerCase();
  const rank = (button) => (nameOf(button) === text ? 0 : nameOf(button).startsWith(text) ? 1 : 2);
  const found = classButtons.filter((button) => nameOf(button).includes(text)).sort((a, b) => rank(a) - rank(b));
  for (const button of classButtons) {
    button.hidden = !found.includes(button);
    button.style.order = rank(button);
  }
  return found;
}

// A spreadsheet would run text that starts with one of these signs.
function cell(value = "") {
  if (typeof value === "number") return value;
  const inert = /^\s*[=+\-@'＝＋－＠]|^[\t\r]/.test(value) ? `'${value}` : value;
  return `"${inert.replaceAll('"', '""')}"`;
}

function download() {
  const answered = questions.slice(0, answers.length);
  const rows = answered.map((question, at) => [...columns.map((column) => question[column]), answers[at]].map(cell));
  const text = [[...columns, "answer"], ...rows].map((row) => `${row.join(",")}\r\n`).join("");
  // Without the byte-order mark, Excel would not take it for UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "answers.csv" }).click();
  isUnsaved = false;
}

function onKey(event) {
  const search = byId("search");
  if (event.target === search) {
    if (event.key === "Enter" && search.value.trim()) filterClasses()[0]?.click();
    if (event.key === "Escape") search.blur();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/" && !search.hidden) {
    event.preventDefault();
    return search.focus();
  }
  // On some keyboards the digits need Shift, so those keys go by their place.
  const key = { "=": "+", Backspace: "z" }[event.key] ?? event.key.toLowerCase();
  const digit = "+-".includes(key) ? undefined : /^Digit(\d)$/.exec(event.code)?.[1];
  const button = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === (digit ?? key));
  if (!button || button.hidden) return;
  event.preventDefault();
  // A key that is held down must not answer the next questions unseen.
  if (!event.repeat || /^(zoom|slice)/.test(button.id)) button.click();
}

classButtons.slice(0, CLASS_KEYS.length).forEach((button, at) => {
  button.dataset.key = CLASS_KEYS[at];
  button.firstElementChild.textContent = CLASS_KEYS[at].toUpperCase();
});
for (const button of document.querySelectorAll("[data-answer]")) button.onclick = () => answer(button.dataset.answer);
byId("search").hidden = classButtons.length < SEARCH_FROM;
byId("search").oninput = filterClasses;
byId("undo").onclick = () => change(answers.slice(0, -1));
byId("clear").onclick = () => confirm(`Delete all ${answers.length} answers from this browser?`) && change([]);
byId("download").onclick = byId("finish").onclick = download;
byId("zoom-in").onclick = () => zoomBy(1.5);
byId("zoom-out").onclick = () => zoomBy(1 / 1.5);
byId("slice-up").onclick = () => stepSlice(1);
byId("slice-down").onclick = () => stepSlice(-1);
addEventListener("keydown", onKey);
addEventListener("resize", draw);
// Another tab may show the same questions.
addEventListener("storage", (event) => event.key === STORE && load());
addEventListener("beforeunload", (event) => isUnsaved && event.preventDefault());
load();
