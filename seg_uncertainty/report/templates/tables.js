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
        element("td", { className: "text" }, classesOf(region), markBadge(region)),
        element("td", {}, written(region.pixels)),
        element("td", {}, written(region.score)),
      );
    const none = element("tr", {}, element("td", { colSpan: 4 }, "None found"));
    replaceKeepingFocus(byId(id), regions.length ? regions.map(row) : [none]);
  }
}

const rowOf = (region, id) => byId(id).rows[tables.get(id).indexOf(region)].querySelector("button");

addEventListener("marks", () => viewer.dialog.open || drawTables());
