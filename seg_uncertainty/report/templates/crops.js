// The chosen region at the input's own resolution, laid over the coarser preview.

const cropFile = ({ image, crop }, extension) => `previews/crops/${crop.number}/${image.path}.${extension}`;
const WRONG_COLOR = "#ff2020";
const closeUp = { region: null, grids: null };

function drawCrops() {
  const region = viewer.region?.crop ? viewer.region : null;
  if (closeUp.region !== region) {
    Object.assign(closeUp, { region, grids: null });
    if (region) gridsIn(cropFile(region, "js"), 0).then((grids) => closeUp.region === region && Object.assign(closeUp, { grids }) && drawCrops());
  }
  [byId("map").value, byId("compare").value].forEach((layer, index) => {
    const frame = stage.panes[index].querySelector(".crop");
    frame.hidden = !closeUp.grids;
    if (frame.hidden) return;
    const [picture, map, classes] = frame.children;
    const [left, top, width, height] = region.crop.box;
    place(frame, percent(region.crop.box));
    load(picture, cropFile(region, "jpg"));
    // A map has no crop, so its preview is cut to this one.
    map.hidden = !(layer in data.meanings);
    if (!map.hidden) place(load(map, previewOf(region.image, layer)), percent([-left / width, -top / height, 1 / width, 1 / height]));
    classes.hidden = !map.hidden || layer === "image";
    if (!classes.hidden) paintClasses(classes, closeUp.grids, layer);
    map.style.opacity = classes.style.opacity = byId("opacity").value / 100;
  });
  drawOutlines(".crop svg", closeUp.grids);
}

function paintClasses(canvas, grids, layer) {
  const bytesOf = (color) => [...[1, 3, 5].map((at) => Number.parseInt(color.slice(at, at + 2), 16)), 255];
  if (layer !== "errors") return paint(canvas, grids, grids[layer], [[0, 0, 0, 0], ...data.classes.map(({ color }) => bytesOf(color))]);
  const wrong = grids.labels.map((label, index) => label && grids.truth[index] && label !== grids.truth[index]);
  paint(canvas, grids, wrong, [[0, 0, 0, 0], bytesOf(WRONG_COLOR)]);
}
