// What the mouse, the fingers, the keys and the buttons do.

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
// The blocks that are open only to show a match, and close again at the next.
let borrowed = new Set();

function refresh() {
  const hadFocus = panel.contains(document.activeElement);
  document.documentElement.classList.toggle("dark", isDark());
  byId("theme").textContent = isDark() ? "Light" : "Dark";
  byId("colour").value = MEASURES.has(look.measure) ? look.measure : "";
  byId("details").ariaPressed = !panel.hidden;
  byId("legend").replaceChildren(...Object.entries(data.regions).map(([party, colour]) =>
    element("span", { style: `background: ${tone(colour)}` }, party)));
  tip.hidden = true;
  shading = colouring();
  paint();
  paintScale();
  showFound();
  showPanel();
  showBreadcrumb();
  if (hadFocus) panel.focus();
  remember();
}

function select(subject) {
  selection = subject;
  refresh();
}

function toggle(node) {
  borrowed.clear();
  holdingStill(node, () => setOpen(node, !isOpen(node)));
  selection = { node };
  // Closing a block that was fitted to the screen goes back to the scale of the one around it.
  const around = viewOf(node.parent);
  const showsAround = !isOpen(node) && around.zoom >= Math.min(camera.zoom, 0.6) && contains(seen(1, around), boundsOf(node));
  if (showsAround && !contains(seen(), boundsOf(node.parent))) glide(around);
  else bringIntoView(node);
  refresh();
}

function goTo(node, subject = { node }) {
  const path = lineage(node), frames = path.slice(0, -1);
  const stale = [...borrowed].filter((frame) => !frames.includes(frame));
  const anchor = path.findLast(isShown) ?? root;
  holdingStill(anchor, () => {
    for (const frame of stale) if (!path.includes(frame) && borrowed.delete(frame)) setOpen(frame, false);
    for (const frame of frames.filter((each) => !isOpen(each))) {
      setOpen(frame, true);
      borrowed.add(frame);
    }
  });
  selection = subject;
  glide(viewOf(node));
  refresh();
}

function stepMatch(by) {
  const count = found.list.length;
  if (!count) return;
  found.current = found.current < 0 && by < 0 ? count - 1 : (found.current + by + count) % count;
  const { node, trail } = found.list[found.current];
  for (const step of trail) if (step.node.box.repeats > 1) shownCopy.set(step.node.address, step.copy);
  goTo(node);
}

function fit() {
  glide(fitting());
  remember();
}

// Pointers

const pointers = new Map();
// The first pointer of a gesture, until it has moved too far to be a click.
let press = null;

function onStage({ clientX, clientY }) {
  const { x, y } = stage.getBoundingClientRect();
  return { x: clientX - x, y: clientY - y };
}

function grip() {
  const [a, b = a] = pointers.values();
  return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, span: Math.hypot(a.x - b.x, a.y - b.y) };
}

function click({ target, x, y }) {
  if (painted.plain) {
    const view = seen(), at = { x: view.x + x / camera.zoom, y: view.y + y / camera.zoom };
    const distance = ([, bounds]) => Math.hypot(centred(bounds).x - at.x, centred(bounds).y - at.y);
    if (painted.plain.length) goTo(painted.plain.reduce((a, b) => (distance(b) < distance(a) ? b : a))[0]);
    return;
  }
  const subject = target.subject ?? null, node = subject?.wire == null ? subject?.node : null;
  if (node?.sheet && (!isOpen(node) || target.isTitle)) toggle(node);
  else select(subject);
}

// The focus goes to the stage, since a box that gets it is brought into view.
stage.addEventListener("mousedown", (event) => event.preventDefault());
stage.addEventListener("pointerdown", (event) => {
  if (event.button !== 0) return;
  stage.focus({ preventScroll: true });
  stage.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, onStage(event));
  const target = { subject: event.target.closest(".wire, .box")?.subject, isTitle: Boolean(event.target.closest(".closes")) };
  press = pointers.size === 1 ? { target, ...onStage(event) } : null;
});
stage.addEventListener("pointermove", (event) => {
  if (!pointers.has(event.pointerId)) return showTip(event);
  const at = onStage(event);
  if (press && Math.hypot(at.x - press.x, at.y - press.y) <= (event.pointerType === "mouse" ? 4 : 10)) return;
  const before = grip();
  pointers.set(event.pointerId, at);
  const after = grip();
  press = null;
  tip.hidden = true;
  panBy(after.x - before.x, after.y - before.y);
  if (before.span && after.span) zoomBy(after.span / before.span, after.x, after.y);
});
for (const type of ["pointerup", "pointercancel"]) {
  stage.addEventListener(type, (event) => {
    if (!pointers.delete(event.pointerId)) return;
    if (press && type === "pointerup") click(press);
    else remember();
    press = null;
  });
}
stage.addEventListener("pointerleave", () => (tip.hidden = true));
stage.addEventListener("wheel", (event) => {
  // In a notebook the wheel scrolls the notebook, until the explorer has been clicked.
  if (!hasAddress && !document.hasFocus() && !event.ctrlKey) return;
  event.preventDefault();
  const { x, y } = onStage(event), unit = event.deltaMode ? 30 : 1;
  zoomBy(Math.exp((-event.deltaY * unit) / 400), x, y);
  panBy(-event.deltaX * unit, 0);
  rememberSoon();
}, { passive: false });

// Keys

// On the parent, since a focus listener on an SVG element would make it a tab stop.
byId("view").addEventListener("focusin", ({ target }) => {
  if (isRefocusing || !target.subject) return;
  bringIntoView(target.subject.node);
  select(target.subject);
});

function toPanel() {
  if (panel.hidden) byId("details").click();
  panel.focus();
}

addEventListener("keydown", (event) => {
  const { key, target } = event, inPanel = panel.contains(target);
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "Escape" && inPanel) return focusOn(selection?.node ?? root);
  if (inPanel || target.matches("input, select")) return;
  const node = target === stage ? selection?.wire == null && selection?.node : target.subject?.node;
  if (Object.hasOwn(ARROWS, key)) panBy(...ARROWS[key].map((step) => step * (event.shiftKey ? -240 : -60)));
  else if (key === "+" || key === "=") zoomBy(1.25);
  else if (key === "-" || key === "_") zoomBy(0.8);
  else if (key === "0") fit();
  else if (key === "/") byId("search").focus();
  else if (key === "i") toPanel();
  else if (key === "Escape") select(null);
  else if ((key === "Enter" || key === " ") && node) node.sheet ? toggle(node) : toPanel();
  else return;
  event.preventDefault();
  if (event.repeat) rememberSoon();
  else remember();
});

byId("search").oninput = ({ target }) => {
  search(target.value.trim());
  refresh();
};
byId("search").onkeydown = ({ key, shiftKey }) => {
  if (key === "Enter") stepMatch(shiftKey ? -1 : 1);
};

// Buttons

const changing = (change) => () => {
  change();
  refresh();
};
const ACTIONS = {
  fit, next: () => stepMatch(1), previous: () => stepMatch(-1), "save-svg": saveSvg, "save-png": savePng,
  theme: changing(() => (look.theme = isDark() ? "light" : "dark")),
  details: changing(() => (panel.hidden = !panel.hidden)),
  key: changing(() => ([selection, panel.hidden] = [null, false])),
  close: changing(() => {
    for (const address of [...opened]) setOpen(nodeAt(address), false);
    borrowed.clear();
    selection = null;
    jump(fitting());
  }),
};
for (const id in ACTIONS) byId(id).onclick = ACTIONS[id];
byId("colour").append(new Option("By kind", ""), ...[...MEASURES].map(([name, { label }]) => new Option(`By ${label}`, name)));
byId("colour").onchange = changing(() => (look.measure = byId("colour").value));
prefersDark.onchange = refresh;

function goToNan() {
  if (data.nan.box) {
    // A parameter belongs to its layer, not to the operation deep inside that first reads it.
    const path = lineage(turnToKey(data.nan.box));
    return goTo((data.nan.source && path.find(({ box }) => box.isLibrary && !isRun(box))) || path.at(-1));
  }
  const wire = root.sheet.wires.findIndex(({ key }) => key === data.nan.wire);
  if (wire >= 0) goTo(childrenOf(root)[root.sheet.columns[0][root.sheet.inputs.indexOf(wire)]], { node: root, wire });
}

if (data.nan) {
  const node = data.nan.box && turnToKey(data.nan.box);
  const names = node ? lineage(node).map((each) => placeOf(each).own.name).filter(Boolean).join(" / ") : "";
  const textContent = `First NaN: ${data.nan.source ?? (names || "in a box that is not drawn")}`;
  Object.assign(byId("nan"), { hidden: false, textContent, title: textContent, onclick: node || data.nan.wire ? goToNan : null });
}

// Starting. A notebook may make the frame before it gives it a size.

function measureStage() {
  const { width, height } = stage.getBoundingClientRect();
  if (width && height) viewport = { width, height };
}

function start() {
  const remembered = recall();
  measureStage();
  if (!viewport.width) return;
  Object.assign(camera, remembered ?? viewOf(root, 1.3));
  stopAt(camera);
  showCamera();
  refresh();
}

new ResizeObserver(() => {
  if (!viewport.width) return start();
  measureStage();
  moveCamera(camera);
  showBreadcrumb();
}).observe(byId("view"));
addEventListener("hashchange", start);
start();
