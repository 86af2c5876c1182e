// Keeps the view in the address, after the #, so that a reload or a link brings it back.

// A notebook's frame has no address of its own.
const hasAddress = location.protocol !== "about:";
let addressTimer = 0;

function remember() {
  clearTimeout(addressTimer);
  if (!hasAddress) return;
  const { x, y, zoom } = destination, first = new Set(data.opened), dotted = (address) => address.replaceAll("/", ".");
  const fields = {
    view: [x.toFixed(2), y.toFixed(2), zoom.toPrecision(6)],
    open: [...opened].filter((address) => !first.has(address)).map(dotted),
    shut: data.opened.filter((address) => !opened.has(address)).map(dotted),
    copy: [...shownCopy].filter(([, copy]) => copy).map(([address, copy]) => dotted(address) + copy),
    box: selection && selection.wire == null ? [dotted(selection.node.address)] : [],
    wire: selection?.wire == null ? [] : [dotted(selection.node.address) + selection.wire],
    find: [found.query], match: found.current < 0 ? [] : [found.current], borrowed: [...borrowed].map(({ address }) => dotted(address)),
    colour: look.measure === (data.color ?? "") ? [] : [look.measure || "kind"],
    theme: look.theme === data.theme ? [] : [look.theme], panel: panel.hidden ? ["hidden"] : [],
  };
  const entries = Object.entries(fields).map(([name, values]) => [name, values.join("_")]).filter(([, text]) => text);
  history.replaceState(null, "", `#${new URLSearchParams(entries)}`);
}

// Browsers limit how often the address may change.
function rememberSoon() {
  clearTimeout(addressTimer);
  addressTimer = setTimeout(remember, 120);
}

// Takes from the address what makes sense for this page, and gives the camera if it has one.
function recall() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const named = (name) => (fields.get(name)?.split("_") ?? []).flatMap((text) => {
    const node = nodeAt(text.replaceAll(".", "/")), number = Number(text.split(".").at(-1));
    return node && (node === root || node.box) && Number.isInteger(number) && number >= 0 ? [[node, number]] : [];
  });
  for (const address of [...opened]) setOpen(nodeAt(address), false);
  for (const address of data.opened) setOpen(nodeAt(address), true);
  for (const [name, open] of [["open", true], ["shut", false]]) for (const [node] of named(name)) if (node.box) setOpen(node, open);
  shownCopy.clear();
  for (const [node, copy] of named("copy")) if (node.box && copy < copyCount(node.box)) shownCopy.set(node.address, copy);
  const boxes = named("box").filter(([node]) => node.box).map(([node]) => ({ node }));
  const wires = named("wire").filter(([node, wire]) => isOpen(node) && node.sheet.wires[wire]).map(([node, wire]) => ({ node, wire }));
  selection = [...boxes, ...wires].find(({ node }) => isShown(node)) ?? null;
  borrowed = new Set(named("borrowed").map(([node]) => node));
  search((byId("search").value = fields.get("find") ?? ""));
  if (found.list[parseInt(fields.get("match"))]) found.current = parseInt(fields.get("match"));
  look.measure = fields.get("colour") ?? data.color ?? "";
  look.theme = fields.get("theme") ?? data.theme;
  panel.hidden = fields.has("panel");
  const [x, y, zoom] = (fields.get("view") ?? "").split("_").map(Number);
  return [x, y, zoom].every(Number.isFinite) ? { x, y, zoom: clamp(zoom, LEAST_ZOOM, MOST_ZOOM) } : null;
}
