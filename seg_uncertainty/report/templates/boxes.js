// The boxes of the viewer's regions, their numbers, and which of them a click or a tap means.

const MOST_NUMBERS = 12;
// In pixels: the room that a number needs, and how far beside it or a box a tap still counts.
const [NUMBER_ROOM, REACH] = [[26, 18], 8];

function drawBoxes() {
  for (const pane of stage.panes) {
    pane.querySelector(".boxes").replaceChildren(...(byId("show-boxes").checked ? boxesIn(pane).map(boxOf) : []));
  }
  thinNumbers();
}

// Label errors and objects lie on the classes, and other regions on the map. Where only one kind is listed, it lies on both.
function boxesIn(pane) {
  const own = ({ kind }) => KINDS.includes(kind) && (KINDS.length === 1 || ["label-error", "object"].includes(kind) === (pane === stage.panes[1]));
  return viewer.image.regions.filter((region) => onSlice(region) && (own(region) || region === viewer.region));
}

function boxOf(region) {
  const className = `box ${region.kind} ${region === viewer.region ? "chosen" : ""} ${region.box[1] < 0.04 ? "topmost" : ""}`;
  const mark = markOf(region);
  const tag = mark ? element("b", { className: mark }, `${region.number} ${mark}`) : element("b", {}, region.number);
  return place(element("div", { className, region }, tag), percent(region.box));
}

// Only the first few in sight are numbered, and none where it would cover another. Zooming in brings the rest.
function thinNumbers() {
  const { room, extent, center } = stage;
  for (const pane of stage.panes) {
    const boxes = [...pane.querySelectorAll(".box")].sort((a, b) => (b.region === viewer.region) - (a.region === viewer.region));
    const taken = [];
    for (const { region, firstChild: number } of boxes) {
      const corner = center.map((at, axis) => (region.box[axis] - at) * extent[axis]);
      const inSight = corner.every((offset, axis) => Math.abs(offset) <= room[axis] / 2 + 1);
      const covers = (other) => corner.every((offset, axis) => Math.abs(offset - other[axis]) < NUMBER_ROOM[axis]);
      number.hidden = !inSight || taken.length === MOST_NUMBERS || taken.some(covers);
      if (!number.hidden) taken.push(corner);
    }
  }
}

// The region whose number is there, or else the smallest of the boxes around that place.
function regionAt({ clientX, clientY, currentTarget: pane }) {
  const distance = (node) => {
    const { left, right, top, bottom } = node.getBoundingClientRect();
    return Math.max(left - clientX, clientX - right, top - clientY, clientY - bottom);
  };
  const area = ({ region: { box } }) => box[2] * box[3];
  const numbers = [...pane.querySelectorAll(".box b:not([hidden])")].sort((a, b) => distance(a) - distance(b));
  if (numbers.length && distance(numbers[0]) <= REACH) return numbers[0].parentElement.region;
  const around = [...pane.querySelectorAll(".box")].filter((box) => distance(box) <= REACH);
  return around.sort((a, b) => area(a) - area(b))[0]?.region ?? null;
}

stage.onDraw = thinNumbers;
