// What the reviewer said of each image and region: kept in the browser, and downloaded as marks.csv.

// All pages on a disk may share one storage, which any of them can read. So it holds only hashes, and no names.
const STORAGE_KEY = `seg-uncertainty marks ${hashOf(location.pathname)} ${data.marksKey}`;
const marks = { given: new Map(), kept: true };

// FNV-1a. The browser's own digests are asynchronous, and missing on pages that are served without HTTPS.
function hashOf(text) {
  return [...text].reduce((hash, letter) => Math.imul(hash ^ letter.codePointAt(0), 0x01000193) >>> 0, 0x811c9dc5).toString(16);
}

// Ranking again gives regions other numbers, so a region is known by its place and size.
const keyOf = (item) => (item.image ? [item.image.picture, item.kind, item.pixels, item.first, item.box].join(" ") : item.picture);
const markOf = (item) => marks.given.get(keyOf(item));
const marksOf = (image) => [image, ...image.regions].map(markOf).filter(Boolean);

function markedItems() {
  const pictures = new Set([...marks.given.keys()].map((key) => key.split(" ")[0]));
  return images.filter(({ picture }) => pictures.has(picture)).flatMap((image) => [image, ...image.regions].filter(markOf));
}

function markBadge(item) {
  const mark = markOf(item);
  return mark ? element("span", { className: `badge mark ${mark}` }, mark) : "";
}

function loadMarks() {
  try {
    if (marks.kept) marks.given = new Map(JSON.parse(localStorage.getItem(STORAGE_KEY)));
  } catch {
    marks.kept = false;
  }
}

function changeMarks(change) {
  loadMarks(); // another tab may have added some
  change(marks.given);
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify([...marks.given]));
  } catch {
    marks.kept = false;
  }
  dispatchEvent(new Event("marks"));
}

function toggleMark(item, mark) {
  const again = markOf(item) === mark;
  changeMarks((given) => (again ? given.delete(keyOf(item)) : given.set(keyOf(item), mark)));
}

// As `results/csv_files.py` writes text: quoted, never a formula, and with any byte that is not UTF-8 spelt out.
function csvText(text) {
  const inert = /^([\t\r]|[\s\x1c-\x1f\x85]*[=+\-@'＝＋－＠])/.test(text) ? `'${text}` : text;
  return `"${inert.replaceAll('"', '""').replace(/\p{Surrogate}/gu, (half) => `\\u${half.charCodeAt(0).toString(16)}`)}"`;
}

function downloadMarks() {
  const rows = markedItems().map((item) => {
    const { name, file, picture } = item.image ?? item;
    return `${csvText(name)},${csvText(file)},${item.number ?? csvText("")},${csvText(markOf(item))},${item.pixels ?? csvText("")},${csvText(picture)}\r\n`;
  });
  // Without the byte order mark, Excel garbles names that are not ASCII.
  const href = URL.createObjectURL(new Blob(["\ufeffname,file,region,mark,pixels,picture\r\n", ...rows], { type: "text/csv" }));
  element("a", { href, download: "marks.csv" }).click();
}

function countMarks() {
  const count = markedItems().length;
  for (const button of document.querySelectorAll(".download")) {
    button.textContent = count ? `Download ${written(count)} mark${count > 1 ? "s" : ""}` : "No marks yet";
    button.ariaDisabled = !count;
  }
  byId("clear").ariaDisabled = !count;
  for (const warning of document.querySelectorAll(".not-kept")) warning.hidden = marks.kept;
}

for (const button of document.querySelectorAll(".download")) button.addEventListener("click", () => isOff(button) || downloadMarks());
byId("clear").addEventListener("click", ({ target }) => {
  if (!isOff(target) && confirm("Remove all marks of this folder?")) changeMarks((given) => given.clear());
});
addEventListener("marks", countMarks);
addEventListener("storage", () => {
  loadMarks();
  dispatchEvent(new Event("marks"));
});
loadMarks();
countMarks();
