// One image at a time, with its figures, its regions and their marks.

const LEAST_VIEW = 96; // pixels of the input

// The arrows step through `queue`, of images or of regions, which is that of the gallery or table named `list`.
const viewer = { dialog: byId("viewer"), list: null, queue: images, item: null, image: null, region: null, slice: 0 };

function openViewer(item, list, queue) {
  Object.assign(viewer, { list, queue });
  if (!viewer.dialog.open) viewer.dialog.showModal();
  viewer.dialog.focus();
  showItem(item);
}

function showItem(item) {
  const image = item.image ?? item;
  const index = viewer.queue.indexOf(item);
  Object.assign(viewer, { item, image, region: null, slice: image.stack ? image.slices[0] : 0 });
  byId("name").textContent = byId("name").title = image.name;
  byId("place").textContent = `${written(index + 1)} of ${written(viewer.queue.length)}`;
  byId("back").ariaDisabled = index === 0;
  byId("on").ariaDisabled = index === viewer.queue.length - 1;
  byId("overlay").href = `overlays/${image.path}.png`;
  const size = image.shape.length === 3 ? `${image.shape.join(" × ")} voxels` : `${image.shape[1]} × ${image.shape[0]} pixels`;
  byId("about").textContent = `Rank ${image.rank} · ${size}`;
  const figure = (column) =>
    element("div", {}, element("dt", {}, columnTitle(column)), element("dd", {}, written(image.figures[column], column), intervalOf(image, column)));
  byId("figures").replaceChildren(...shownColumns.filter((column) => !["pixels", "regions"].includes(column)).map(figure));
  byId("slices").hidden = !image.stack;
  byId("slice").max = image.stack ? image.shape[2] - 1 : 0;
  byId("show-outlines").disabled = !image.hasGrids;
  drawViewer();
  const isReduced = image.regions.some(({ crop }) => crop);
  byId("stage").classList.toggle("reduced", isReduced);
  stage.fit(isReduced ? image.shape.toReversed() : image.size);
  if (item !== image) showRegion(item);
}

// Null stands for the whole image.
function showRegion(region) {
  if (region?.box) {
    byId("show-boxes").checked = true;
    if (region.kind === "label-error" && !byId("show-outlines").checked) byId("compare").value = "truth";
    if (viewer.image.stack) viewer.slice = region.point[2];
    stage.frame(region.crop?.box ?? withSurroundings(region));
  } else stage.fit();
  chooseRegion(region);
}

// A few pixels cannot be judged by themselves, so the box grows to twice its size, and to a least one.
function withSurroundings({ box: [left, top, ...sides], image: { shape } }) {
  const pixels = shape.length === 3 ? shape : shape.toReversed();
  const [width, height] = sides.map((side, axis) => Math.max(2 * side, Math.min(0.5, LEAST_VIEW / pixels[axis])));
  return [left + (sides[0] - width) / 2, top + (sides[1] - height) / 2, width, height];
}

function chooseRegion(region) {
  viewer.region = region;
  drawViewer();
  const [panel, row] = [byId("own"), byId("own").querySelector(".chosen")];
  // Only the list scrolls, so that on a phone the panes stay in sight.
  panel.scrollTop = Math.min(Math.max(panel.scrollTop, row.offsetTop + 2 * row.offsetHeight - panel.clientHeight), row.offsetTop - row.offsetHeight);
}

function showSlice(slice) {
  viewer.slice = Math.min(Math.max(slice, 0), byId("slice").max);
  drawViewer();
}

function drawViewer() {
  const { image, region, slice } = viewer;
  byId("slice").value = slice;
  byId("slice-place").textContent = `Slice ${slice}${image.stack?.axes ? ` (${OPPOSITE[image.stack.axes[2]]} → ${image.stack.axes[2]})` : ""}`;
  byId("target").textContent = region ? `Mark region ${region.number}` : "Mark the image";
  for (const button of byId("marks").querySelectorAll("button")) button.ariaPressed = button.value === markOf(region ?? image);
  drawFinding();
  drawSideList();
  drawPanes();
}

function drawFinding() {
  const { image, region } = viewer;
  const hint = image.regions.some(({ kind }) => KINDS.includes(kind)) ? "Choose a numbered box, or press R, to look at it closely." : "Nothing is listed in this image.";
  const details = region ? [sizeOf(region), ...whereIs(region)] : [];
  if (region?.crop && [2, 3].some((side) => region.box[side] > region.crop.box[side])) details.push("only a part is shown");
  byId("question").textContent = region ? `${region.number}. ${questionOf(region)}` : image.remark ?? (image.counts.map(countInWords).join(" ") || hint);
  byId("where").textContent = details.join(" · ");
}

// While the list has the focus, it is on the chosen entry.
function drawSideList() {
  const hasFocus = byId("own").contains(document.activeElement);
  byId("whole").replaceChildren(entryOf(null));
  for (const list of byId("own").querySelectorAll("[data-kind]")) {
    const entries = viewer.image.regions.filter(({ kind }) => kind === list.dataset.kind).map(entryOf);
    const more = viewer.image.unlisted[list.dataset.kind];
    list.replaceChildren(...entries, more ? element("p", { className: "note" }, moreInWords(list.dataset.kind, more)) : "");
    list.parentElement.hidden = !entries.length;
  }
  if (hasFocus) byId("own").querySelector(".chosen").focus({ preventScroll: true });
}

function entryOf(region) {
  const onclick = () => {
    showRegion(region);
    viewer.dialog.scrollTop = 0;
  };
  // Tab chooses an entry too, or a mark's key would go to another one than that which has the focus.
  const onfocus = ({ target }) => target.matches(":focus-visible") && region !== viewer.region && showRegion(region);
  const button = element("button", { type: "button", className: region === viewer.region ? "chosen" : "", onclick, onfocus });
  if (!region) button.append(element("span", {}, "Whole image"), markBadge(viewer.image));
  else {
    const size = viewer.image.stack ? `slice ${region.point[2]}` : sizeOf(region);
    button.title = viewer.image.stack ? `On slices ${region.first} to ${region.last}` : region.box ? "" : "It lies on none of these slices";
    button.classList.toggle("elsewhere", !onSlice(region));
    button.append(element("b", { className: region.kind }, region.number), element("span", {}, classesOf(region)), markBadge(region) || element("small", {}, size));
  }
  return button;
}

function stepItem(step) {
  const item = viewer.queue[viewer.queue.indexOf(viewer.item) + step];
  if (item) showItem(item);
}

// In the order of the side panel, and after the last to the whole image.
function stepRegion(step) {
  const stops = [null, ...KINDS.flatMap((kind) => viewer.image.regions.filter((region) => region.kind === kind))];
  showRegion(stops.at((stops.indexOf(viewer.region) + step) % stops.length));
}

const markChosen = (mark) => toggleMark(viewer.region ?? viewer.image, mark);

for (const button of byId("marks").querySelectorAll("button")) button.addEventListener("click", () => markChosen(button.value));
viewer.dialog.addEventListener("input", () => showSlice(byId("slice").valueAsNumber));
addEventListener("marks", () => viewer.dialog.open && drawViewer());
