// What the two panes show of the viewer's image and slice: layers, outlines, and the classes under the pointer.

const LAYER_WORDS = { labels: "Predicted", suggestions: "Suggested", truth: "Mask" };
const OPPOSITE = { R: "L", L: "R", A: "P", P: "A", S: "I", I: "S" };
const KINDS = [...byId("own").querySelectorAll("[data-kind]")].map((list) => list.dataset.kind);
const shown = { image: null, slice: null, grids: null, pointer: null };
const percent = (shares) => shares.map((share) => `${100 * share}%`);
const onSlice = (region) => region.box && region.first <= viewer.slice && viewer.slice <= region.last;

function drawPanes() {
  const { image, slice } = viewer;
  for (const option of byId("compare").options) {
    option.disabled = !image.masked && ["truth", "errors"].includes(option.value);
  }
  if (byId("compare").selectedOptions[0].disabled) byId("compare").value = "labels";
  const [map, compare] = [byId("map").value, byId("compare").value];
  [map, compare].forEach((layer, index) => {
    const pane = stage.panes[index];
    showLayer(pane.querySelector(".picture"), "image").alt = image.name;
    Object.assign(showLayer(pane.querySelector(".layer"), layer), { hidden: layer === "image" }).style.opacity = byId("opacity").value / 100;
    pane.querySelector(".letters").replaceChildren(...lettersOf(image).map((letter) => element("b", {}, letter)));
  });
  showLayer(byId("locator").firstElementChild, "image");
  drawBoxes();
  byId("meaning").textContent = byId("meaning").title = data.meanings[map] ?? "";
  if (map in data.meanings) Object.assign(byId("scale"), { src: `previews/scales/${map}.png`, alt: `Colour scale: ${columnTitle(map)}` });
  byId("legend").hidden = compare === "errors" || (compare === "image" && !byId("show-outlines").checked);
  byId("error-legend").hidden = compare !== "errors";
  if (shown.image !== image || shown.slice !== slice) {
    Object.assign(shown, { image, slice, grids: null });
    if (image.hasGrids) {
      gridsIn(`previews/grids/${image.path}.js`, slice).then((grids) => {
        if (shown.image !== image || shown.slice !== slice) return;
        shown.grids = grids;
        drawGrids();
      });
    }
  }
  drawGrids();
  drawCrops();
  drawWindow();
}

// Until it has loaded, the last picture would pass for this one, so it is hidden.
function load(picture, src) {
  if (picture.getAttribute("src") === src) return picture;
  Object.assign(picture, { src, onload: () => picture.classList.remove("loading") });
  picture.classList.toggle("loading", !picture.complete);
  return picture;
}

// A volume's slices lie one below the other in a few tall pictures.
function showLayer(picture, layer) {
  const { image, slice } = viewer;
  const perStrip = image.stack?.perStrip ?? 1;
  const strip = Math.floor(slice / perStrip);
  const stripOf = (number) => `previews/slices/${number}/${layer}/${image.path}.png`;
  const src = image.stack ? stripOf(strip) : previewOf(image, layer);
  if (picture.getAttribute("src") !== src) {
    load(picture, src);
    const beside = [strip - 1, strip + 1].filter((number) => image.stack && number >= 0 && number * perStrip < image.shape[2]);
    picture.preloaded = beside.map((number) => element("img", { src: stripOf(number) }));
  }
  const count = image.stack ? Math.min(perStrip, image.shape[2] - strip * perStrip) : 1;
  return place(picture, percent([0, -(slice % perStrip), 1, count]));
}

// For the top, right, bottom and left edges.
function lettersOf({ stack }) {
  if (!stack?.axes) return [];
  const [right, top] = [stack.axes[0], stack.flipped ? OPPOSITE[stack.axes[1]] : stack.axes[1]];
  return [top, right, OPPOSITE[top], OPPOSITE[right]];
}

function drawGrids() {
  drawOutlines(".frame svg", shown.grids);
  byId("outline-legend").hidden = !(byId("show-outlines").checked && viewer.image.hasGrids);
  byId("mask-legend").hidden = !viewer.image.masked;
  pointAt(shown.pointer);
}

// The left pane outlines the prediction. The right adds the mask's outline, and colours the prediction's by class.
function drawOutlines(selector, given) {
  const grids = byId("show-outlines").checked ? given : null;
  const path = (d, className, color = "") => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", "path");
    node.setAttribute("d", d);
    node.classList.add(className);
    node.style.stroke = color;
    return node;
  };
  const [labels, truth] = ["labels", "truth"].map((layer) => (grids?.[layer] ? [...outlinesOf(grids[layer], grids.width, grids.height)] : []));
  const joined = (outlines, className) => (outlines.length ? [path(outlines.map(([, d]) => d).join(""), className)] : []);
  const [left, right] = stage.panes.map((pane) => pane.querySelector(selector));
  left.replaceChildren(...joined(labels, "plain"));
  right.replaceChildren(...labels.map(([value, d]) => path(d, "labels", data.classes[value - 1].color)), ...joined(truth, "under"), ...joined(truth, "truth"));
  if (grids) for (const each of [left, right]) each.setAttribute("viewBox", `0 0 ${grids.width} ${grids.height}`);
}

// Of grids that cover a box of the picture. Null for a place outside it.
function cellAt(x, y, grids, box) {
  if (!grids) return null;
  const [column, row] = [Math.floor(((x - box[0]) / box[2]) * grids.width), Math.floor(((y - box[1]) / box[3]) * grids.height)];
  return column >= 0 && column < grids.width && row >= 0 && row < grids.height ? { grids, index: row * grids.width + column } : null;
}

// `pointer` is its offset in a pane, or null.
function pointAt(pointer) {
  shown.pointer = pointer;
  const [x, y] = pointer ? stage.placeAt(pointer) : [];
  const { grids, index } = cellAt(x, y, closeUp.grids, closeUp.region?.crop.box) ?? cellAt(x, y, shown.grids, [0, 0, 1, 1]) ?? {};
  byId("pointed").hidden = !grids;
  for (const dot of document.querySelectorAll(".dot")) place(dot, percent([x, y])).hidden = !grids;
  if (!grids) return;
  const line = ([layer, words]) => {
    const { name, color } = data.classes[grids[layer][index] - 1] ?? { name: "void" };
    const swatch = element("i", { className: color ? "swatch" : "swatch void", style: color ? `background: ${color}` : "" });
    return element("span", {}, element("small", {}, `${words} `), swatch, name);
  };
  const offered = ([layer]) => grids[layer] && byId("compare").querySelector(`[value=${layer}]`);
  byId("pointed").replaceChildren(...Object.entries(LAYER_WORDS).filter(offered).map(line));
}
