// Two panes that zoom and pan together. Places are fractions of the picture.

class Stage {
  static MOST_ZOOM = 32;

  constructor(panes) {
    this.panes = panes;
    this.size = [1, 1];
    for (const pane of panes) {
      pane.addEventListener("wheel", (event) => this.wheel(event, pane), { passive: false });
      pane.addEventListener("pointerdown", (event) => pane.setPointerCapture(event.pointerId));
      pane.addEventListener("pointermove", (event) => {
        if (pane.hasPointerCapture(event.pointerId)) this.pan(event.movementX, event.movementY);
      });
      pane.addEventListener("dblclick", () => this.fit());
    }
    new ResizeObserver(() => this.draw()).observe(panes[0]);
    this.fit();
  }

  get room() {
    return [this.panes[0].clientWidth, this.panes[0].clientHeight];
  }

  // The picture's width and height on the screen.
  get extent() {
    const scale = this.zoom * Math.min(...this.room.map((room, axis) => room / this.size[axis]));
    return this.size.map((size) => Math.max(1, size * scale));
  }

  fit(size = this.size) {
    Object.assign(this, { size, zoom: 1, center: [0.5, 0.5] });
    this.draw();
  }

  // Fill half of the pane with a box.
  frame([left, top, width, height]) {
    Object.assign(this, { zoom: 1, center: [left + width / 2, top + height / 2] });
    const spare = [width, height].map((side, axis) => this.room[axis] / (2 * side * this.extent[axis]));
    this.zoomBy(Math.min(...spare, Stage.MOST_ZOOM / 4));
  }

  // `offset` is the point that stays in place, in pixels from the pane's middle.
  zoomBy(factor, offset = [0, 0]) {
    const before = this.extent;
    this.zoom = Math.min(Math.max(this.zoom * factor, 1), Stage.MOST_ZOOM);
    const after = this.extent;
    this.center = this.center.map((at, axis) => at + offset[axis] * (1 / before[axis] - 1 / after[axis]));
    this.draw();
  }

  wheel(event, pane) {
    event.preventDefault();
    const { left, top, width, height } = pane.getBoundingClientRect();
    const pixels = event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30);
    this.zoomBy(2 ** (-pixels / 300), [event.clientX - left - width / 2, event.clientY - top - height / 2]);
  }

  pan(...pixels) {
    this.center = this.center.map((at, axis) => at - pixels[axis] / this.extent[axis]);
    this.draw();
  }

  draw() {
    const { room, extent } = this;
    this.center = this.center.map((at, axis) => {
      const margin = Math.min(0.5, room[axis] / 2 / extent[axis]);
      return Math.min(Math.max(at, margin), 1 - margin);
    });
    const corner = this.center.map((at, axis) => room[axis] / 2 - at * extent[axis]);
    for (const pane of this.panes) {
      place(pane.firstElementChild, [...corner, ...extent].map((pixels) => `${pixels}px`));
      pane.classList.toggle("magnified", extent[0] > 3 * this.size[0]);
    }
    byId("zoom").textContent = `${Math.round(100 * this.zoom)}%`;
  }
}

function place(node, [left, top, width, height]) {
  Object.assign(node.style, { left, top, width, height });
  return node;
}
