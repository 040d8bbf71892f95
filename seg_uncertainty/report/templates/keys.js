// The viewer's keys, and the buttons that do the same.

function stepChoice(select, step) {
  const options = [...select.options].filter((option) => !option.disabled && !option.hidden);
  options.at((options.indexOf(select.selectedOptions[0]) + step) % options.length).selected = true;
}

const PAN = 80;
const keys = {
  arrowleft: () => stepItem(-1),
  arrowright: () => stepItem(1),
  arrowup: () => stepChoice(byId("map"), -1),
  arrowdown: () => stepChoice(byId("map"), 1),
  "shift arrowleft": () => stage.pan(PAN, 0),
  "shift arrowright": () => stage.pan(-PAN, 0),
  "shift arrowup": () => stage.pan(0, PAN),
  "shift arrowdown": () => stage.pan(0, -PAN),
  1: () => markChosen("fine"),
  2: () => markChosen("fix"),
  3: () => markChosen("wrong label"),
  r: () => stepRegion(1),
  "shift r": () => stepRegion(-1),
  ",": () => showSlice(viewer.slice - 1),
  ".": () => showSlice(viewer.slice + 1),
  pagedown: () => showSlice(viewer.slice - 1),
  pageup: () => showSlice(viewer.slice + 1),
  c: () => stepChoice(byId("compare"), 1),
  w: () => byId("windows").hidden || stepChoice(byId("window"), 1),
  b: () => byId("show-boxes").click(),
  o: () => byId("show-outlines").click(),
  "[": () => byId("opacity").stepDown(2),
  "]": () => byId("opacity").stepUp(2),
  "+": () => stage.zoomBy(1.5),
  "=": () => stage.zoomBy(1.5),
  "-": () => stage.zoomBy(1 / 1.5),
  0: () => showRegion(null),
  "?": () => byId("keys").togglePopover(),
  escape: () => (byId("keys").matches(":popover-open") ? byId("keys").hidePopover() : leaveViewer()),
};

document.addEventListener("keydown", (event) => {
  const key = event.key?.toLowerCase();
  const action = (event.shiftKey && keys[`shift ${key}`]) || keys[key];
  // Many keyboards type brackets with AltGr, which reads as Ctrl and Alt.
  const shortcut = (event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(key);
  const ownKey =
    event.target.matches("select") ? ["arrowup", "arrowdown"].includes(key)
    : event.target.matches("[type=range]") && key.startsWith("arrow");
  if (!viewer.dialog.open || !action || shortcut || (ownKey && !event.shiftKey)) return;
  event.preventDefault();
  // A mark's key also takes it back, so holding it down counts once.
  if (event.repeat && "123".includes(key)) return;
  action();
  if (viewer.dialog.open) drawPanes();
});

const buttons = { back: "arrowleft", on: "arrowright", "zoom-in": "+", "zoom-out": "-", zoom: "0", "slice-back": ",", "slice-on": "." };
for (const [id, key] of Object.entries(buttons)) byId(id).addEventListener("click", keys[key]);
// After a drag of a slider, the arrow keys step through the images again.
for (const id of ["opacity", "slice", "level", "width"]) byId(id).addEventListener("pointerup", () => viewer.dialog.focus());
