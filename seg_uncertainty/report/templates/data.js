// The images of the run, and how their figures are written. Users' text goes into the page only as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const images = data.rows.map(([name, path, rank, kind, shape, preview, slices, masked, values, ...lists]) => {
  const figures = Object.fromEntries(data.columns.map((column, index) => [column, values[index] ?? null]));
  const image = { name, path, rank, kind, shape, preview, slices, masked, figures };
  const [regions, labelErrors] = lists.map((list) =>
    list.map(([score, pixels, predicted, labelled, box, suggested = predicted, unknown = false]) => ({
      image, score, pixels, predicted, labelled, box, suggested, unknown,
    })),
  );
  image.regions = regions.filter((region) => !region.unknown);
  Object.assign(image, { unknown: regions.filter((region) => region.unknown), labelErrors });
  return image;
});

function previewOf(image, layer) {
  const extension = ["labels", "truth", "errors", "suggestions"].includes(layer) ? "png" : "jpg";
  return `previews/${layer}/${image.path}.${extension}`;
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function columnTitle(column) {
  const words = { miou: "mean IoU", nll: "NLL", ece: "ECE", hd95: "HD95" }[column] ?? column.replaceAll("_", " ").replace("dice", "Dice");
  return words[0].toUpperCase() + words.slice(1);
}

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
  if (region.labelled !== null) return `${region.predicted}, labelled ${region.labelled}`;
  if (region.unknown) return `taken for ${region.predicted}`;
  return region.suggested === region.predicted ? region.predicted : `${region.predicted} → ${region.suggested}`;
}
