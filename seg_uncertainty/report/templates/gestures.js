// The mouse and fingers on the panes.

const [TAP, SWIPE, NOTCH] = [6, 60, 40]; // pixels
const FLICK = 400; // milliseconds
const gesture = { pointers: new Map(), start: null, began: 0, moved: false, wheeled: 0, beganInViewer: true };

function offsetOf({ clientX, clientY, currentTarget }) {
  const { left, top, width, height } = currentTarget.getBoundingClientRect();
  return [clientX - left - width / 2, clientY - top - height / 2];
}

// The middle of the first two pointers, and the distance between them.
function grip() {
  const [a, b = a] = gesture.pointers.values();
  return { middle: [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2], span: Math.hypot(a[0] - b[0], a[1] - b[1]) };
}

const gestures = {
  pointerdown(event) {
    if (event.button) return;
    event.currentTarget.setPointerCapture(event.pointerId);
    gesture.pointers.set(event.pointerId, offsetOf(event));
    // Two fingers are neither a tap nor a swipe.
    const alone = gesture.pointers.size === 1;
    Object.assign(gesture, { start: alone ? offsetOf(event) : null, began: event.timeStamp, moved: !alone });
    pointAt(offsetOf(event));
  },
  pointermove(event) {
    const offset = offsetOf(event);
    if (gesture.pointers.has(event.pointerId)) {
      const before = grip();
      gesture.pointers.set(event.pointerId, offset);
      const after = grip();
      if (before.span && after.span) stage.zoomBy(after.span / before.span, before.middle);
      stage.pan(...after.middle.map((at, axis) => at - before.middle[axis]));
      gesture.moved ||= Math.hypot(...offset.map((at, axis) => at - gesture.start[axis])) > TAP;
    }
    pointAt(offset);
  },
  pointerup(event) {
    if (!gesture.pointers.delete(event.pointerId) || !gesture.start) return;
    const [across, down] = offsetOf(event).map((at, axis) => at - gesture.start[axis]);
    const swiped = event.pointerType === "touch" && Math.abs(across) > Math.max(SWIPE, 2 * Math.abs(down));
    // The rows of a table open zoomed. There a slow drag pans, and a flick steps.
    const steps = stage.zoom === 1 || (viewer.item === viewer.region && event.timeStamp - gesture.began < FLICK);
    if (swiped && steps) stepItem(-Math.sign(across));
  },
  pointercancel: (event) => gesture.pointers.delete(event.pointerId),
  pointerleave: (event) => event.pointerType !== "touch" && pointAt(null),
  click: (event) => gesture.moved || chooseRegion(regionAt(event)),
  dblclick: () => showRegion(viewer.region),
  wheel(event) {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30);
    if (!viewer.image.stack || event.ctrlKey || event.metaKey) return stage.zoomBy(2 ** (-pixels / 300), offsetOf(event));
    if (Math.abs((gesture.wheeled += pixels)) < NOTCH) return;
    showSlice(viewer.slice - Math.sign(gesture.wheeled));
    gesture.wheeled = 0;
  },
};
for (const pane of stage.panes) {
  for (const [type, handle] of Object.entries(gestures)) pane.addEventListener(type, handle, { passive: false });
}

// The first click of two may open the viewer. The second is then not meant for whatever it lands on.
for (const type of ["mousedown", "click", "dblclick"]) {
  const guard = (event) => {
    if (type === "mousedown" && event.detail === 1) gesture.beganInViewer = viewer.dialog.open;
    if (event.detail < 2 || gesture.beganInViewer || !viewer.dialog.open) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener(type, guard, { capture: true });
}
