// The images of the run, and how their figures are written. Users' text goes into the page only as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const images = data.rows.map(([name, path, file, picture, rank, shape, slices, masked, size, hasGrids, stack, values, regions]) => {
  const figures = Object.fromEntries(data.columns.map((column, index) => [column, values[index] ?? null]));
  const image = { name, path, file, picture, rank, shape, slices, masked, size, hasGrids, stack, figures };
  image.regions = regions.map(([score, pixels, predicted, labelled, box, suggested = predicted, unknown], index) => {
    const kind = labelled !== null ? "label-error" : unknown ? "unknown" : "doubtful";
    return { image, number: index + 1, kind, score, pixels, predicted, labelled, suggested, ...placeOf(box, image) };
  });
  return image;
});

// `box` is left, top, width and height in shares of the picture. In a volume, the region lies on slices `first` to `last`.
function placeOf(box, { shape: [width, height], stack }) {
  if (!stack) return { box, first: 0, last: 0 };
  const [x, y, first, right, top, end] = box;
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

function classesOf(region) {
  if (region.kind === "label-error") return `${region.predicted}, labelled ${region.labelled}`;
  if (region.kind === "unknown") return `taken for ${region.predicted}`;
  return region.suggested === region.predicted ? region.predicted : `${region.predicted} → ${region.suggested}`;
}
