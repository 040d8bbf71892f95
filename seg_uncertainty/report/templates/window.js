// The range of a CT's Hounsfield units that is shown from black to white: its level, or middle, and its width.

// As `report/grids.py` stores them. 0 is no data.
const [LEAST_UNITS, UNIT_STEPS] = [-1025, 4097];
const windowed = { image: null, slice: null, grids: null };

// A slice's picture has the scan's own window. For any other, its values are loaded and painted over it.
function drawWindow() {
  const { image, slice } = viewer;
  const choice = byId("window").value;
  byId("windows").hidden = !(image.stack && image.window);
  const isPainted = !byId("windows").hidden && choice !== "own";
  if (image.window && choice !== "custom") [byId("level").value, byId("width").value] = choice === "own" ? image.window : choice.split(" ");
  const [level, width] = ["level", "width"].map((id) => (byId(`${id}-value`).value = byId(id).valueAsNumber));
  if (isPainted && (windowed.image !== image || windowed.slice !== slice)) {
    // Between two slices the last one stays, or the default window would flash up.
    Object.assign(windowed, { image, slice, grids: windowed.image === image ? undefined : null });
    const { perStrip } = image.stack;
    gridsIn(`previews/slices/${Math.floor(slice / perStrip)}/units/${image.path}.js`, slice % perStrip).then((grids) => {
      if (windowed.image !== image || windowed.slice !== slice) return;
      windowed.grids = grids;
      drawWindow();
    });
  }
  const greyOf = (stored) => (255 * (stored + LEAST_UNITS - level + width / 2)) / width;
  const colors = isPainted && windowed.grids && Array.from({ length: UNIT_STEPS }, (_, stored) => [...Array(3).fill(greyOf(stored)), stored && 255]);
  for (const pane of stage.panes) {
    pane.querySelector(".windowed").hidden = !isPainted || windowed.grids === null;
    if (colors) paint(pane.querySelector(".windowed"), windowed.grids, windowed.grids.units, colors);
  }
}

for (const id of ["level", "width"]) byId(id).addEventListener("input", () => (byId("window").value = "custom"));
