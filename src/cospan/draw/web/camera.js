// Which part of the drawing is in view: the point at the middle of the stage, and the zoom.

const camera = { x: 0, y: 0, zoom: 1 };
const MARGIN = 20, GLIDE_MS = 260, LEAST_ZOOM = 1e-4, MOST_ZOOM = 8;
// Below this, fitting a block would show nothing of it.
const USELESS_ZOOM = 0.06;
const prefersStill = matchMedia("(prefers-reduced-motion: reduce)");
let viewport = { width: 0, height: 0 };
// Where the camera is on its way to, or is.
let destination = { ...camera }, frameRequest = 0;

function seen(times = 1, { x, y, zoom } = camera) {
  const width = (times * viewport.width) / zoom, height = (times * viewport.height) / zoom;
  return { x: x - width / 2, y: y - height / 2, width, height };
}

const contains = (outer, inner) => inner.x >= outer.x && inner.x + inner.width <= outer.x + outer.width &&
  inner.y >= outer.y && inner.y + inner.height <= outer.y + outer.height;

function showCamera() {
  const { x, y, zoom } = camera;
  world.setAttribute("transform", `translate(${viewport.width / 2 - x * zoom} ${viewport.height / 2 - y * zoom}) scale(${zoom})`);
}

function moveCamera(to) {
  Object.assign(camera, to);
  showCamera();
  if (!contains(painted.region, seen()) || (painted.plain && camera.zoom > 1.3 * painted.zoom)) paint();
}

function stopAt(to) {
  cancelAnimationFrame(frameRequest);
  destination = { ...camera, ...to };
}

function jump(to) {
  stopAt(to);
  moveCamera(destination);
}

function glide(to) {
  if (prefersStill.matches) return jump(to);
  stopAt(to);
  const from = { ...camera }, start = performance.now();
  const step = () => {
    const t = Math.min(1, (performance.now() - start) / GLIDE_MS), eased = t * t * (3 - 2 * t);
    const mix = (a, b) => a + (b - a) * eased, { x, y, zoom } = destination;
    // With the width of the view changing evenly, what is in view at both ends stays in view.
    moveCamera(t < 1 ? { x: mix(from.x, x), y: mix(from.y, y), zoom: 1 / mix(1 / from.zoom, 1 / zoom) } : destination);
    if (t < 1) frameRequest = requestAnimationFrame(step);
  };
  frameRequest = requestAnimationFrame(step);
}

function zoomToFit({ width, height }) {
  const zoom = Math.min((viewport.width - 2 * MARGIN) / (width || 1), (viewport.height - 2 * MARGIN) / (height || 1));
  return clamp(zoom, LEAST_ZOOM, 1.3);
}

const centred = ({ x, y, width, height }, zoom) => ({ x: x + width / 2, y: y + height / 2, zoom });
const fitting = () => centred(boundsOf(root), zoomToFit(boundsOf(root)));

// The view of a node at a zoom of 1 or the present one, as far as it fits. Of a very long block, its start.
function viewOf(node, wanted = Math.max(destination.zoom, 1)) {
  const bounds = boundsOf(node), zoom = Math.min(zoomToFit(bounds) < 1.3 ? zoomToFit(bounds) : MOST_ZOOM, wanted);
  if (zoomToFit(bounds) >= USELESS_ZOOM || !node.inner) return centred(bounds, zoom);
  const [start, top] = turned(bounds.x, bounds.y), [length] = turned(viewport.width, viewport.height);
  const entry = (node.inner.inputs[0] ?? node.inner.top) + (node === root ? -node.inner.top : node.origin - node.top);
  const [x, y] = turned(start + (length / 2 - MARGIN) / 0.8, top + entry);
  return { x, y, zoom: 0.8 };
}

// The camera stays where it is if the node is already in view and can be read.
function bringIntoView(node) {
  const view = viewOf(node), isLegible = destination.zoom >= Math.min(view.zoom, 0.6);
  if (!isLegible || !contains(seen(1, destination), boundsOf(node))) glide(view);
}

// Zooms about a point that is given from the corner of the stage.
function zoomBy(factor, px = viewport.width / 2, py = viewport.height / 2) {
  const zoom = clamp(camera.zoom * factor, Math.min(0.05, fitting().zoom / 2, camera.zoom), MOST_ZOOM);
  const change = 1 / camera.zoom - 1 / zoom;
  jump({ x: camera.x + (px - viewport.width / 2) * change, y: camera.y + (py - viewport.height / 2) * change, zoom });
}

const panBy = (dx, dy) => jump({ x: camera.x - dx / camera.zoom, y: camera.y - dy / camera.zoom });

// Makes a change to the layout, while a corner of a node that is shown before and after keeps its place on the screen.
function holdingStill(node, change) {
  const before = boundsOf(node);
  change();
  const after = boundsOf(node);
  Object.assign(camera, { x: camera.x + after.x - before.x, y: camera.y + after.y - before.y });
  stopAt(camera);
  showCamera();
}
