// The images of the run, and how their figures are written. Users' text goes into the page only as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const images = data.rows.map(([name, path, rank, kind, shape, preview, slices, masked, values, ...lists]) => {
  const figures = Object.fromEntries(data.columns.map((column, index) => [column, values[index] ?? null]));
  const image = { name, path, rank, kind, shape, preview, slices, masked, figures };
  [image.regions, image.labelErrors] = lists.map((list) =>
    list.map(([score, pixels, predicted, labelled, box]) => ({ image, score, pixels, predicted, labelled, box })),
  );
  return image;
});

function previewOf(image, layer) {
  const extension = ["labels", "truth", "errors"].includes(layer) ? "png" : "jpg";
  return `previews/${layer}/${image.path}.${extension}`;
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function columnTitle(column) {
  const words = { miou: "mean IoU", nll: "NLL", ece: "ECE" }[column] ?? column.replaceAll("_", " ");
  return words[0].toUpperCase() + words.slice(1);
}

const wholeNumbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

function written(value, column) {
  if (value === null) return "–";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number") return String(value);
  if (["error_rate", "miou", "pixel_accuracy"].includes(column)) return `${(100 * value).toFixed(1)}%`;
  return Number.isInteger(value) || Math.abs(value) >= 100 ? wholeNumbers.format(value) : value.toPrecision(3);
}

function classesOf(region) {
  return region.labelled === null ? region.predicted : `${region.predicted}, labelled ${region.labelled}`;
}
