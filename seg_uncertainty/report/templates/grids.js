// An image's classes as numbers, from `results/class_layers.py`, and their outlines. 0 is void, and class k is k + 1.

let loaded = { image: null, file: null };

// One slice's grids by layer, with their width and height. Null where the folder has none.
async function gridsOf(image, slice) {
  if (loaded.image !== image) loaded = { image, file: image.hasGrids ? runScript(`previews/grids/${image.path}.js`) : null };
  const file = await loaded.file;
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
