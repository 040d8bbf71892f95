// Slices of whole numbers, from `report/grids.py`, and their outlines. Among classes 0 is void, and class k is k + 1.

const KEPT_SCRIPTS = 4;
const scripts = new Map();

// One slice's grids by layer, with their width and height. Null where the file is missing.
async function gridsIn(src, slice) {
  const loading = scripts.get(src) ?? runScript(src);
  scripts.delete(src);
  scripts.set(src, loading);
  if (scripts.size > KEPT_SCRIPTS) scripts.delete(scripts.keys().next().value);
  const file = await loading;
  if (!file) return null;
  const grids = { width: file.width, height: file.height };
  for (const [layer, slices] of Object.entries(file.layers)) {
    const packed = Uint8Array.from(atob(slices[slice]), (letter) => letter.charCodeAt(0));
    const bytes = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
    grids[layer] = bytes.byteLength > file.width * file.height ? new Uint16Array(bytes) : new Uint8Array(bytes);
  }
  return grids;
}

function runScript(src) {
  return new Promise((resolve) => {
    const script = document.head.appendChild(element("script", { src }));
    script.onload = script.onerror = () => {
      script.remove();
      resolve(script.grids);
    };
  });
}

// `colors` has the red, green, blue and alpha of each value.
function paint(canvas, { width, height }, values, colors) {
  const table = new Uint32Array(Uint8ClampedArray.from(colors.flat()).buffer);
  const pixels = new Uint32Array(values).map((value) => table[value]);
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width), 0, 0);
}

// An SVG path for each class. A border between two classes belongs to the later one, so none to the background.
function outlinesOf(grid, width, height) {
  const paths = new Map();
  const trace = (lines, length, across, along, segment) => {
    for (let line = 1; line < lines; line++) {
      for (let at = 0, start = 0, owner = 0; at <= length; at++) {
        const [a, b] = [grid[(line - 1) * across + at * along], grid[line * across + at * along]];
        const now = at < length && a !== b ? Math.max(a, b) : 0;
        if (now === owner) continue;
        if (owner) paths.set(owner, (paths.get(owner) ?? "") + segment(line, start, at));
        [start, owner] = [at, now];
      }
    }
  };
  trace(height, width, width, 1, (y, start, stop) => `M${start} ${y}H${stop}`);
  trace(width, height, 1, width, (x, start, stop) => `M${x} ${start}V${stop}`);
  return paths;
}
