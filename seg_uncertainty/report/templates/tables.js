// The tables of the run's highest-scoring regions, one for each kind.

const TOP_REGIONS = 100;
const tables = new Map(
  [...byId("regions").querySelectorAll("[data-kind]")].map((body) => {
    const regions = images.flatMap((image) => image.regions.filter(({ kind }) => kind === body.dataset.kind));
    return [body.id, regions.sort((a, b) => b.score - a.score).slice(0, TOP_REGIONS)];
  }),
);

function drawTables() {
  for (const [id, regions] of tables) {
    const row = (region) =>
      element(
        "tr",
        { className: "link", onclick: () => enterViewer(region, id, regions) },
        element("td", {}, element("button", { type: "button" }, region.image.name)),
        data.volumes ? element("td", {}, region.point[2] ?? "") : "",
        element("td", { className: "text" }, classesOf(region), markBadge(region)),
        element("td", {}, written(region.pixels)),
        element("td", {}, written(region.score)),
      );
    const none = element("tr", {}, element("td", { colSpan: 5 }, "None found"));
    replaceKeepingFocus(byId(id), regions.length ? regions.map(row) : [none]);
  }
}

for (const [id, regions] of tables) {
  const note = byId(id).closest(".card").querySelector(".cut-short");
  const { kind } = byId(id).dataset;
  const [listed, more] = [data.listed[kind] ?? 0, data.unlisted[kind]];
  note.textContent = [listed > regions.length && `These are the first ${regions.length} of ${written(listed)}.`, more && moreInWords(kind, more)].filter(Boolean).join(" ");
}

const rowOf = (region, id) => byId(id).rows[tables.get(id).indexOf(region)].querySelector("button");

addEventListener("marks", () => viewer.dialog.open || drawTables());
