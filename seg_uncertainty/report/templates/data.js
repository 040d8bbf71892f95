// The images of the run, and how their figures are written. Users' text goes into the page only as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const images = data.rows.map(([name, path, file, picture, rank, shape, slices, masked, size, hasGrids, stack, values, regions, more]) => {
  const figures = Object.fromEntries(data.columns.map((column, index) => [column, values[index] ?? null]));
  const image = { name, path, file, picture, rank, shape, slices, masked, size, hasGrids, stack, figures, unlisted: {}, counts: [], window: null, ...more };
  image.regions = regions.map((cells, index) => regionOf(image, index + 1, cells));
  return image;
});

// `box` is left, top, width and height in shares of the picture. In a volume, the region lies on slices `first` to `last`.
function regionOf(image, number, [score, pixels, predicted, labelled, box, point, more = {}]) {
  const { kind = "doubtful", suggested = predicted, coordinates = {}, crop } = more;
  const nameOf = (channel) => data.classes[channel]?.name;
  return {
    image, number, score, pixels, point, coordinates,
    kind: labelled !== null ? "label-error" : ["predicted", "missed"].includes(kind) ? "object" : kind,
    missed: kind === "missed",
    predicted: nameOf(predicted), labelled: nameOf(labelled), suggested: nameOf(suggested),
    crop: crop && { number: crop[0], box: inShares(crop.slice(1), image) },
    ...(image.stack ? placeInVolume(box, image) : { box: crop ? inShares(box, image) : box, first: 0, last: 0 }),
  };
}

function inShares([top, left, bottom, right], { shape: [height, width] }) {
  return [left / width, top / height, (right - left) / width, (bottom - top) / height];
}

function placeInVolume([x, y, first, right, top, end], { shape: [width, height], stack }) {
  return { box: [x / width, stack.flipped ? y / height : 1 - top / height, (right - x) / width, (top - y) / height], first, last: end - 1 };
}

function previewOf(image, layer) {
  const extension = ["labels", "truth", "errors", "suggestions"].includes(layer) ? "png" : "jpg";
  return `previews/${layer}/${image.path}.${extension}`;
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// The focus would fall to the body with the old children, so it goes to the button in the same place.
function replaceKeepingFocus(parent, children) {
  const focused = [...parent.querySelectorAll("button")].indexOf(document.activeElement);
  parent.replaceChildren(...children);
  if (focused < 0) return;
  const buttons = parent.querySelectorAll("button");
  buttons[Math.min(focused, buttons.length - 1)]?.focus({ preventScroll: true });
}

// A button that is really disabled loses the focus.
const isOff = (button) => button.ariaDisabled === "true";

function columnWords(column) {
  return { miou: "mIoU", nll: "NLL", ece: "ECE", hd95: "HD95" }[column] ?? column.replaceAll("_", " ").replace("dice", "Dice");
}

const capital = (words) => (words === "mIoU" ? words : words[0].toUpperCase() + words.slice(1));
const columnTitle = (column) => capital(columnWords(column));
const wholeNumbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

function written(value, column) {
  if (value === null) return "–";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number") return String(value);
  if (["error_rate", "predicted_error_rate"].includes(column)) return `${(100 * value).toFixed(1)}%`;
  return Number.isInteger(value) || Math.abs(value) >= 100 ? wholeNumbers.format(value) : value.toPrecision(3);
}

// The ends of an interval are shown with their figure.
const shownColumns = data.columns.filter((column) => !/_(low|high)$/.test(column));

function intervalOf(image, column) {
  const [low, high] = ["low", "high"].map((end) => image.figures[`${column}_${end}`] ?? null);
  return low === null ? "" : element("small", {}, `${written(low, column)}–${written(high, column)}`);
}
