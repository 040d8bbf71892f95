// Two panes that zoom and pan together. Places are fractions of the picture, and offsets are pixels from a pane's middle.

class Stage {
  static MOST_ZOOM = 32;
  // A picture that has more to show than that can be enlarged until a pixel is so wide.
  static WIDEST_PIXEL = 16;

  constructor(panes) {
    this.panes = panes;
    new ResizeObserver(() => this.draw()).observe(panes[0]);
    this.fit([1, 1]);
  }

  get room() {
    return [this.panes[0].clientWidth, this.panes[0].clientHeight];
  }

  // The picture's width and height on the screen.
  get extent() {
    const scale = this.zoom * Math.min(...this.room.map((room, axis) => room / this.size[axis]));
    return this.size.map((size) => Math.max(1, size * scale));
  }

  get mostZoom() {
    return Math.max(Stage.MOST_ZOOM, Stage.WIDEST_PIXEL / Math.min(...this.room.map((room, axis) => Math.max(1, room) / this.size[axis])));
  }

  placeAt(offset) {
    return this.center.map((at, axis) => at + offset[axis] / this.extent[axis]);
  }

  fit(size = this.size) {
    Object.assign(this, { size, zoom: 1, center: [0.5, 0.5] });
    this.draw();
  }

  // Fill the pane with a box.
  frame([left, top, width, height]) {
    Object.assign(this, { zoom: 1, center: [left + width / 2, top + height / 2] });
    const spare = [width, height].map((side, axis) => this.room[axis] / (side * this.extent[axis]));
    this.zoomBy(Math.min(...spare, this.mostZoom / 4));
  }

  // The point at `offset` stays in place.
  zoomBy(factor, offset = [0, 0]) {
    const before = this.extent;
    this.zoom = Math.min(Math.max(this.zoom * factor, 1), this.mostZoom);
    const after = this.extent;
    this.center = this.center.map((at, axis) => at + offset[axis] * (1 / before[axis] - 1 / after[axis]));
    this.draw();
  }

  pan(...pixels) {
    this.center = this.placeAt(pixels.map((each) => -each));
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
      pane.classList.toggle("zoomed", this.zoom > 1);
    }
    const seen = room.map((pixels, axis) => Math.min(1, pixels / extent[axis]));
    place(byId("seen"), [...this.center.map((at, axis) => at - seen[axis] / 2), ...seen].map((share) => `${100 * share}%`));
    Object.assign(byId("locator"), { hidden: this.zoom < 2 }).style.setProperty("--aspect", this.size[0] / this.size[1]);
    byId("zoom").textContent = this.zoom < 100 ? `${Math.round(100 * this.zoom)}%` : `${Math.round(this.zoom)}×`;
    this.onDraw?.();
  }
}

function place(node, [left, top, width, height]) {
  Object.assign(node.style, { left, top, width, height });
  return node;
}

const stage = new Stage([byId("map-pane"), byId("compare-pane")]);
