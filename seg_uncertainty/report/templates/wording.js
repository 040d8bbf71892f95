// What the page says of a region: its classes, what is in question there, and where it lies.

function classesOf({ kind, missed, predicted, labelled, suggested }) {
  if (kind === "label-error") return `${predicted}, but ${labelled} in the mask`;
  if (kind === "unknown") return `taken for ${predicted}`;
  if (kind === "object") return `${predicted}, ${missed ? "missed" : "false"}?`;
  return suggested === predicted ? predicted : `${predicted} → ${suggested}`;
}

function questionOf({ kind, missed, predicted, labelled, suggested }) {
  if (kind === "label-error") return `The mask says ${labelled}, and the ${data.judge} says ${predicted}.`;
  if (kind === "unknown") return `The network says ${predicted}, but this is unlike anything in the reference images.`;
  if (kind === "object") return missed ? `The network may have missed an object here: ${predicted}.` : `The network says ${predicted}, and this object may be false.`;
  return suggested === predicted ? `The network says ${predicted}, which is in doubt.` : `The network says ${predicted}, and the second opinion suggests ${suggested}.`;
}

const sizeOf = ({ image, pixels }) => `${written(pixels)} ${image.shape.length === 3 ? "vox" : "px"}`;

// Coordinates have no separators of thousands, so that they can be pasted into another program.
function whereIs({ point, coordinates: at }) {
  const places = [point.length === 3 ? `voxel ${point.join(", ")}` : `x ${point[1]}, y ${point[0]}`];
  if ("slide_x" in at) places[0] = `x ${at.slide_x}, y ${at.slide_y} on the slide`;
  if ("ras_x" in at) places.push(`RAS ${[at.ras_x, at.ras_y, at.ras_z].map((each) => each.toFixed(1)).join(", ")} mm`);
  if ("map_x" in at && at.map_x !== at.longitude) places.push(`map ${at.map_x}, ${at.map_y}`);
  if ("latitude" in at) places.push(`lat, lon ${at.latitude.toFixed(6)}, ${at.longitude.toFixed(6)}`);
  return places;
}

// One class's objects in an image.
function countInWords([channel, count, estimate, low, high, truth]) {
  const interval = low === null ? "" : ` (90% interval ${low} to ${high})`;
  return `${data.classes[channel].name}: ${written(count)} found, ${written(estimate)} estimated${interval}${truth === null ? "" : `, ${written(truth)} in the mask`}.`;
}

// Fainter doubt is not searched once a list is full, so there its number is only the least.
const moreInWords = (kind, count) => `${kind === "doubtful" ? "At least " : ""}${written(count)} more ${count === 1 ? "is" : "are"} not listed.`;
