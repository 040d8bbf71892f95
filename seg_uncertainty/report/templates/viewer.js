// One image at a time: a map beside the labels, with the image's figures and regions.

const viewer = { dialog: byId("viewer"), order: images, image: null, region: null };
const stage = new Stage([byId("map-pane"), byId("compare-pane")]);
const boxed = (image) => [...image.regions, ...image.unknown, ...image.labelErrors].filter((region) => region.box);

// The arrow keys step through `order`.
function openViewer(image, order, region = null) {
  viewer.order = order;
  if (!viewer.dialog.open) viewer.dialog.showModal();
  viewer.dialog.focus();
  showImage(image);
  if (region?.box) showRegion(region);
}

function showImage(image) {
  Object.assign(viewer, { image, region: null });
  const index = viewer.order.indexOf(image);
  byId("name").textContent = byId("name").title = image.name;
  byId("place").textContent = `${written(index + 1)} of ${written(viewer.order.length)}`;
  byId("back").ariaDisabled = index === 0;
  byId("on").ariaDisabled = index === viewer.order.length - 1;
  byId("overlay").href = `overlays/${image.path}.png`;
  byId("about").textContent =
    image.shape.length === 3
      ? `Rank ${image.rank}. A volume of ${image.shape.join(" × ")}. Its most uncertain slices: ${image.slices.join(", ")}.`
      : `Rank ${image.rank}. ${image.shape[1]} × ${image.shape[0]} pixels.`;
  byId("figures").replaceChildren(
    ...shownColumns.flatMap((column) => [
      element("dt", {}, columnTitle(column)),
      element("dd", {}, written(image.figures[column], column), intervalOf(image, column)),
    ]),
  );
  history.replaceState(null, "", `#image=${image.path}`);
  stage.fit(image.preview);
  drawLayers();
  drawRegions();
}

function showRegion(region) {
  viewer.region = region;
  byId("show-boxes").checked = true;
  if (region.labelled !== null) byId("compare").value = "truth";
  stage.frame(region.box);
  drawLayers();
  drawRegions();
}

function drawLayers() {
  const { image } = viewer;
  for (const option of byId("compare").options) {
    option.disabled = !image.masked && ["truth", "errors"].includes(option.value);
  }
  if (byId("compare").selectedOptions[0].disabled) byId("compare").value = "labels";
  const [map, compare] = [byId("map").value, byId("compare").value];
  byId("meaning").textContent = `${columnTitle(map)}: ${data.meanings[map]}`;
  [map, compare].forEach((layer, index) => {
    const pane = stage.panes[index];
    Object.assign(pane.querySelector(".picture"), { src: previewOf(image, "image"), alt: image.name });
    pane.querySelector(".layer").src = previewOf(image, layer);
    pane.querySelector(".layer").style.opacity = byId("opacity").value / 100;
    pane.querySelector(".boxes").hidden = !byId("show-boxes").checked;
  });
  Object.assign(byId("scale"), { src: `previews/scales/${map}.png`, alt: `Colour scale: ${columnTitle(map)}` });
  byId("legend").hidden = !["labels", "truth", "suggestions"].includes(compare);
  byId("error-legend").hidden = compare !== "errors";
}

function drawRegions() {
  const { image } = viewer;
  const chosen = (region) => (region === viewer.region ? "chosen" : "");
  const box = (region) => {
    const className = `box ${region.unknown ? "unknown" : region.labelled === null ? "" : "label-error"} ${chosen(region)}`;
    return place(element("div", { className }), region.box.map((share) => `${100 * share}%`));
  };
  for (const pane of stage.panes) pane.querySelector(".boxes").replaceChildren(...boxed(image).map(box));

  const entry = (region) => {
    const onclick = () => {
      showRegion(region);
      viewer.dialog.focus();
    };
    const size = `${written(region.pixels)} ${image.shape.length === 3 ? "voxels" : "px"}`;
    const title = region.box ? "Zoom to this region" : "It lies on none of these slices";
    const properties = { type: "button", className: chosen(region), disabled: !region.box, title, onclick };
    return element("button", properties, element("span", {}, classesOf(region)), element("small", {}, size));
  };
  const lists = { "own-regions": image.regions, "own-unknown": image.unknown, "own-label-errors": image.labelErrors };
  for (const [id, list] of Object.entries(lists)) {
    byId(id)?.replaceChildren(...(list.length ? list.map(entry) : ["None"]));
  }
}

function stepImage(step) {
  const image = viewer.order[viewer.order.indexOf(viewer.image) + step];
  if (image) showImage(image);
}

function stepRegion() {
  const regions = boxed(viewer.image);
  if (regions.length) showRegion(regions[(regions.indexOf(viewer.region) + 1) % regions.length]);
}

function stepChoice(select, step) {
  const options = [...select.options].filter((option) => !option.disabled);
  options.at((options.indexOf(select.selectedOptions[0]) + step) % options.length).selected = true;
}

const keys = {
  arrowleft: () => stepImage(-1),
  arrowright: () => stepImage(1),
  arrowup: () => stepChoice(byId("map"), -1),
  arrowdown: () => stepChoice(byId("map"), 1),
  c: () => stepChoice(byId("compare"), 1),
  r: stepRegion,
  b: () => byId("show-boxes").click(),
  "[": () => byId("opacity").stepDown(2),
  "]": () => byId("opacity").stepUp(2),
  "+": () => stage.zoomBy(1.5),
  "=": () => stage.zoomBy(1.5),
  "-": () => stage.zoomBy(1 / 1.5),
  0: () => stage.fit(),
};

document.addEventListener("keydown", (event) => {
  const action = keys[event.key.toLowerCase()];
  // Many keyboards type brackets with AltGr, which reads as Ctrl and Alt.
  const shortcut = (event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(event.key);
  const ownKey =
    event.target.matches("select") ? ["ArrowUp", "ArrowDown"].includes(event.key)
    : event.target.matches("[type=range]") && event.key.startsWith("Arrow");
  if (!viewer.dialog.open || !action || shortcut || ownKey) return;
  event.preventDefault();
  action();
  drawLayers();
});

const buttons = { back: "arrowleft", on: "arrowright", "zoom-in": "+", "zoom-out": "-", zoom: "0" };
for (const [id, key] of Object.entries(buttons)) byId(id).addEventListener("click", keys[key]);
byId("close").addEventListener("click", () => viewer.dialog.close());
viewer.dialog.addEventListener("input", drawLayers);
// After a drag of the slider, the arrow keys step through the images again.
byId("opacity").addEventListener("pointerup", () => viewer.dialog.focus());
viewer.dialog.addEventListener("close", () => {
  if (!viewer.dialog.open) history.replaceState(null, "", location.href.split("#")[0]);
});

function followLink() {
  const image = images.find(({ path }) => location.hash === `#image=${path}`);
  if (image) openViewer(image, images);
}
addEventListener("hashchange", followLink);
followLink();
