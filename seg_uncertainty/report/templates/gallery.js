// The gallery and the tables of regions. Only one page of cards exists at a time, however many images there are.

const PAGE = 24;
const TOP_REGIONS = 100;
const RISES_WITH_DOUBT = { predicted_dice: false, predicted_error_rate: true };
const gallery = { order: images, page: 0, falling: data.order.falling };
const alphabet = new Intl.Collator("en", { numeric: true });

function sortGallery() {
  const column = byId("sort").value;
  const wanted = byId("filter").value.trim().toLowerCase();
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
  gallery.order = images.filter((image) => image.name.toLowerCase().includes(wanted)).sort(compare);
  byId("direction").textContent = gallery.falling ? "↓ Descending" : "↑ Ascending";
  showPage(0);
}

function showPage(page) {
  gallery.page = page;
  const total = gallery.order.length;
  const [start, stop] = [page * PAGE, Math.min(total, (page + 1) * PAGE)];
  byId("gallery").replaceChildren(...gallery.order.slice(start, stop).map(card));
  byId("showing").textContent = total
    ? `${written(start + 1)}–${written(stop)} of ${written(total)}`
    : "No image has such a name";
  byId("page-back").disabled = page === 0;
  byId("page-on").disabled = stop === total;
  byId("page-back").hidden = byId("page-on").hidden = total <= PAGE;
}

function card(image) {
  const sorted = byId("sort").value;
  const column = sorted in image.figures ? sorted : data.rankedBy;
  const onerror = () => (byId("missing").hidden = false);
  const label = (name) => element("span", { className: "clip" }, columnTitle(name.replace(/^mean_/, "")));
  const line = (name) => element("small", {}, label(name), written(image.figures[name], name));
  return element(
    "button",
    { type: "button", className: "thumb", title: image.name, onclick: () => openViewer(image, gallery.order) },
    element("img", { src: previewOf(image, "thumbnail"), alt: "", onerror }),
    element("span", { className: "rank" }, image.rank),
    image.figures.unfamiliar ? element("span", { className: "badge warning" }, "unfamiliar") : "",
    // Long names differ at their ends, so it is the start that is cut off.
    element("span", { className: "name clip" }, element("bdi", { dir: "ltr" }, image.name)),
    ...[...new Set([column, "error_rate"])].filter((name) => name in image.figures).map(line),
  );
}

function listRegions(body, regions) {
  const row = (region) =>
    element(
      "tr",
      { className: "link", onclick: () => openViewer(region.image, images, region) },
      element("td", {}, element("button", { type: "button" }, region.image.name)),
      element("td", { className: "text" }, classesOf(region)),
      element("td", {}, written(region.pixels)),
      element("td", {}, written(region.score)),
    );
  const rows = regions.sort((a, b) => b.score - a.score).slice(0, TOP_REGIONS).map(row);
  const none = element("tr", {}, element("td", { colSpan: 4 }, "None found"));
  body?.replaceChildren(...(rows.length ? rows : [none]));
}

byId("sort").append(...["rank", "name", ...shownColumns].map((column) => new Option(columnTitle(column), column)));
byId("sort").value = data.order.column;
byId("sort").addEventListener("change", ({ target }) => {
  gallery.falling = RISES_WITH_DOUBT[target.value] ?? data.columns.includes(target.value);
  sortGallery();
});
byId("direction").addEventListener("click", () => {
  gallery.falling = !gallery.falling;
  sortGallery();
});
byId("filter").addEventListener("input", sortGallery);
for (const [id, step] of [["page-back", -1], ["page-on", 1]]) {
  byId(id).addEventListener("click", () => {
    showPage(gallery.page + step);
    byId("images").scrollIntoView();
  });
}
viewer.dialog.addEventListener("close", () => {
  const page = Math.floor(gallery.order.indexOf(viewer.image) / PAGE);
  if (viewer.order === gallery.order && page >= 0 && page !== gallery.page) showPage(page);
});

sortGallery();
listRegions(byId("top-regions"), images.flatMap((image) => image.regions));
listRegions(byId("top-unknown"), images.flatMap((image) => image.unknown));
listRegions(byId("top-label-errors"), images.flatMap((image) => image.labelErrors));
