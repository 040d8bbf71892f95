// The address holds the page's state, so Back, Forward, a reload and a bookmark all come back to it.
// The viewer is one step in the history, however many images it has shown.

const [GALLERY_CONTROLS, VIEWER_CONTROLS] = [["sort", "filter", "show"], ["map", "compare", "opacity", "show-boxes", "show-outlines", "window", "level", "width"]];
const valueOf = (id) => String(byId(id).type === "checkbox" ? byId(id).checked : byId(id).value);
const usual = { ...Object.fromEntries([...GALLERY_CONTROLS, ...VIEWER_CONTROLS].map((id) => [id, valueOf(id)])), falling: String(gallery.falling), page: "1" };
let leaving = false;

function setControl(id, value) {
  const control = byId(id);
  if (control.type === "checkbox") control.checked = value === "true";
  else control.value = value;
  if (control.selectedIndex < 0) control.value = usual[id];
}

function addressNow() {
  const { dialog, list, item, image, region, slice } = viewer;
  const controls = [...GALLERY_CONTROLS, ...(dialog.open ? VIEWER_CONTROLS : [])].map((id) => [id, valueOf(id)]);
  const state = { ...Object.fromEntries(controls), falling: gallery.falling, page: gallery.page + 1 };
  if (dialog.open) Object.assign(state, { region: region?.number, slice: image.stack ? slice : undefined }, item.image && { list, row: item.number });
  if (state.window !== "custom") Object.assign(state, { level: undefined, width: undefined });
  const parts = Object.entries(state).filter(([key, value]) => value !== undefined && String(value) !== usual[key]);
  // A path is already encoded, and may not be UTF-8.
  const hash = [dialog.open && `image=${image.path}`, String(new URLSearchParams(parts))].filter(Boolean).join("&");
  return location.href.split("#")[0] + (hash && `#${hash}`);
}

function remember() {
  // Opening the viewer takes the cursor from the filter, whose change then comes before the viewer has an image.
  if (viewer.dialog.open && !viewer.item) return;
  if (!leaving && addressNow() !== location.href) history.replaceState(history.state, "", addressNow());
}

function enterViewer(item, list, queue) {
  remember();
  // Marking takes images out of a filter by marks, and they must stay in the queue after a reload.
  const pictures = list === "gallery" && byId("show").value !== "all" ? queue.map(({ picture }) => picture) : [];
  history.pushState({ entered: true, pictures }, "");
  openViewer(item, list, queue);
  remember();
}

function leaveViewer() {
  if (leaving) return;
  leaving = Boolean(history.state?.entered);
  if (leaving) return history.back();
  history.replaceState(null, "", location.href.replace(/(?<=[#&])image=[^&]*/, ""));
  followAddress();
}

function followAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const number = (key) => Number.parseInt(given.get(key));
  leaving = false;
  for (const id of GALLERY_CONTROLS) setControl(id, given.get(id) ?? usual[id]);
  gallery.falling = (given.get("falling") ?? usual.falling) === "true";
  arrangeGallery(number("page") - 1 || 0);
  drawTables();

  const path = location.hash.match(/[#&]image=([^&]*)/)?.[1];
  const image = images.find((each) => each.path === path) ?? images.find(({ name }) => name === given.get("image"));
  byId("unknown-image").hidden = Boolean(image) || path === undefined;
  byId("unknown-image").textContent = `This folder has no image named “${given.get("image")}”.`;
  if (!image) return closeViewer();
  const [list, row, region] = [given.get("list"), image.regions[number("row") - 1], image.regions[number("region") - 1]];
  if (tables.get(list)?.includes(row)) openViewer(row, list, tables.get(list));
  else {
    const queued = new Set(history.state?.pictures);
    openViewer(image, "gallery", arranged((each) => each === image || queued.has(each.picture)));
  }
  showRegion(KINDS.includes(region?.kind) ? region : null);
  for (const id of VIEWER_CONTROLS) setControl(id, given.get(id) ?? usual[id]);
  showSlice(number("slice") >= 0 ? number("slice") : viewer.slice);
}

// The focus goes to the card or row of what was shown last.
function closeViewer() {
  const { item, list } = viewer;
  if (!item) return;
  viewer.item = null;
  viewer.dialog.close();
  const origin = item.image ? rowOf(item, list) : cardOf(item);
  origin.focus({ preventScroll: true });
  remember();
  // By then the browser has put the page back where it was.
  requestAnimationFrame(() => {
    const { left, top, width, height } = origin.getBoundingClientRect();
    if (!origin.contains(document.elementFromPoint(left + width / 2, top + height / 2))) origin.scrollIntoView({ block: "nearest" });
  });
}

addEventListener("popstate", followAddress);
// Not on every keydown or move of a slider: browsers limit how often the address may change.
for (const type of ["keyup", "click", "dblclick", "change", "pointerup"]) addEventListener(type, remember);
byId("filter").addEventListener("input", remember);
viewer.dialog.addEventListener("wheel", () => {
  clearTimeout(remember.timer);
  remember.timer = setTimeout(remember, 200);
}, { passive: true });
addEventListener("click", () => (byId("unknown-image").hidden = true));
byId("close").addEventListener("click", leaveViewer);
// A phone's Back button closes the dialog by itself.
viewer.dialog.addEventListener("close", () => viewer.item && !viewer.dialog.open && leaveViewer());
// A link to a section would replace the state.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    const section = byId(link.hash.slice(1));
    Object.assign(section, { tabIndex: -1 }).focus({ preventScroll: true });
    section.scrollIntoView();
  });
}
followAddress();
