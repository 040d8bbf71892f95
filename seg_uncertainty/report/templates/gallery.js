// The gallery. Only one page of cards exists at a time, however many images there are.

const PAGE = 24;
const RISES_WITH_DOUBT = { predicted_dice: false, predicted_error_rate: true };
const SOFT_DICE = "Soft Dice is low where much of the foreground is in doubt. It only ranks the images.";
const gallery = { order: images, page: 0, falling: false };
const alphabet = new Intl.Collator("en", { numeric: true });

// The images that the filters let through, and any that are `kept` all the same, in the chosen order.
function arranged(kept = () => false) {
  const column = byId("sort").value;
  const valueOf = (image) => (column in image.figures ? image.figures[column] : image[column]);
  const compare = (first, second) => {
    const [a, b] = [valueOf(first), valueOf(second)];
    // The estimates of an unfamiliar image may be far too good, so it counts as the worst.
    const worst = Boolean(second.figures.unfamiliar) - Boolean(first.figures.unfamiliar);
    if (worst && column in RISES_WITH_DOUBT) return gallery.falling === RISES_WITH_DOUBT[column] ? worst : -worst;
    // An image that lacks the figure comes last in either direction.
    if (a === null || b === null) return (a === null) - (b === null);
    return (gallery.falling ? -1 : 1) * (typeof a === "string" ? alphabet.compare(a, b) : a - b);
  };
  const passes = filterOf(byId("filter").value.trim().toLowerCase(), byId("show").value);
  return images.filter((image) => passes(image) || kept(image)).sort(compare);
}

function arrangeGallery(page = 0) {
  gallery.order = arranged();
  byId("direction").textContent = gallery.falling ? "↓ Descending" : "↑ Ascending";
  byId("order").textContent = orderInWords(byId("sort").value);
  showPage(page);
}

function filterOf(text, show) {
  // Every file may lie in a folder whose name holds the text, so only a text with a slash is sought in the whole path.
  const named = ({ name, file }) => [name, /[\\/]/.test(text) ? file : file.split(/[\\/]/).pop()].some((each) => each.toLowerCase().includes(text));
  // The page holds only the end of an absolute path, and the text may be the whole of it.
  const pasted = ({ file }) => ["/", "\\"].some((slash) => text.endsWith(slash + file.toLowerCase()));
  const marked = (given) => ({ marked: given.length, unmarked: !given.length })[show] ?? given.includes(show);
  return (image) => (named(image) || pasted(image)) && (show === "all" || marked(marksOf(image)));
}

function orderInWords(column) {
  if (column === "name") return `Sorted by name, from ${gallery.falling ? "Z to A" : "A to Z"}.`;
  const hasMaps = Object.keys(data.meanings).length > 0;
  if (column === "rank" && !hasMaps && !data.columns.includes("error_rate")) return "Nothing ranks these images.";
  const order =
    column === "rank" ? `Ranked by ${columnWords(data.rankedBy)}, ${hasMaps && data.judge === "network" ? "most uncertain" : "worst"} ${gallery.falling ? "last" : "first"}`
    : `Sorted by ${columnWords(column)}, ${gallery.falling ? "highest" : "lowest"} first`;
  const apart = data.unfamiliarFirst && (column === "rank" || column in RISES_WITH_DOUBT);
  const meaning = (column === "rank" ? data.rankedBy : column) === "soft_dice" ? ` ${SOFT_DICE}` : "";
  return `${order}.${meaning}${apart ? " Unfamiliar images count as the worst." : ""}`;
}

function showPage(page) {
  const total = gallery.order.length;
  gallery.page = Math.max(0, Math.min(page, Math.ceil(total / PAGE) - 1));
  const [start, stop] = [gallery.page * PAGE, Math.min(total, (gallery.page + 1) * PAGE)];
  replaceKeepingFocus(byId("gallery"), gallery.order.slice(start, stop).map(card));
  byId("showing").textContent = total ? `${written(start + 1)}–${written(stop)} of ${written(total)}` : "No image matches";
  byId("page-back").ariaDisabled = start === 0;
  byId("page-on").ariaDisabled = stop === total;
  byId("page-back").hidden = byId("page-on").hidden = total <= PAGE;
}

// Turns to its page. Where the filter now leaves the image out, the first card stands in.
function cardOf(image) {
  const index = gallery.order.indexOf(image);
  if (index >= 0) showPage(Math.floor(index / PAGE));
  return byId("gallery").children[Math.max(index, 0) % PAGE] ?? byId("show");
}

function card(image) {
  const sorted = byId("sort").value;
  const column = sorted in image.figures ? sorted : data.rankedBy;
  const onerror = () => (byId("missing").hidden = false);
  const label = (name) => element("span", { className: "clip" }, columnTitle(name.replace(/^mean_/, "")));
  const line = (name) => element("small", {}, label(name), written(image.figures[name], name));
  const marked = image.regions.filter(markOf).length;
  return element(
    "button",
    { type: "button", className: "thumb", title: image.name, onclick: () => enterViewer(image, "gallery", gallery.order) },
    element("img", { src: previewOf(image, "thumbnail"), alt: "", onerror }),
    element("span", { className: "rank" }, image.rank),
    element(
      "span",
      { className: "badges" },
      image.figures.unfamiliar ? element("span", { className: "badge warning" }, "unfamiliar") : "",
      markBadge(image),
      marked ? element("span", { className: "badge" }, `${marked} region${marked > 1 ? "s" : ""} marked`) : "",
    ),
    // Long names differ at their ends, so it is the start that is cut off.
    element("span", { className: "name clip" }, element("bdi", { dir: "ltr" }, image.name)),
    ...[...new Set([column, "objects", "estimated_objects", "error_rate"])].filter((name) => name in image.figures).map(line),
  );
}

byId("sort").append(...["rank", "name", ...shownColumns].map((column) => new Option(columnTitle(column), column)));
byId("sort").addEventListener("change", ({ target }) => {
  // The worst come first.
  const lowIsWorst = [...data.lowIsDoubtful, "dice", "miou"].some((name) => target.value.endsWith(name));
  gallery.falling = data.columns.includes(target.value) && !lowIsWorst;
  arrangeGallery();
});
byId("direction").addEventListener("click", () => {
  gallery.falling = !gallery.falling;
  arrangeGallery();
});
for (const id of ["filter", "show"]) byId(id).addEventListener("input", () => arrangeGallery());
for (const [id, step] of [["page-back", -1], ["page-on", 1]]) {
  byId(id).addEventListener("click", () => {
    if (isOff(byId(id))) return;
    showPage(gallery.page + step);
    byId("images").scrollIntoView();
  });
}
addEventListener("marks", () => viewer.dialog.open || arrangeGallery(gallery.page));
