// What is told of a box or a wire: in the side panel, in the tip under the mouse, and in the breadcrumb.

const panel = byId("panel"), tip = byId("tip");
const paramTensors = new Map(data.params.map(([path, index]) => [path, data.tensors[index]]));
const MOST_LINKS = 60, MOST_IN_TIP = 12;
const link = (text, onclick) => element("button", { className: "link", onclick }, text);

function table(rows) {
  const cells = (row) => row.map((content) => element("td", {}, ...[content].flat()));
  return element("table", {}, ...rows.filter(([, content]) => content && content.length !== 0).map((row) => element("tr", {}, ...cells(row))));
}

function shortened(items, limit) {
  return items.length > limit ? [...items.slice(0, limit), `and ${items.length - limit} more`] : items;
}

function tensorRows({ rows, histogram }) {
  if (!histogram) return rows;
  const tallest = most(histogram, 1);
  const bars = histogram.map((count) => element("i", { style: `height: ${count ? Math.max(1, (30 * count) / tallest) : 0}px` }));
  return [...rows, ["histogram", element("div", { className: "histogram" }, ...bars)]];
}

// The fields of a record get a line each, and those with a NaN come first, so that the tip fits on the screen.
function briefRows(values) {
  if (values.length <= 2) return values.flatMap(([name, tensor]) => [["field", values.length > 1 && name], ...tensorRows(tensor)]);
  const rows = values.toSorted(([, a], [, b]) => Boolean(b.nan) - Boolean(a.nan)).slice(0, MOST_IN_TIP).map(([name, tensor]) => {
    const facts = Object.fromEntries(tensor.rows), nan = tensor.nan && facts.NaN ? `NaN ${facts.NaN}` : "";
    return [name, [facts.value ?? facts.range, nan].filter(Boolean).join(", ")];
  });
  return [...rows, ["", values.length > MOST_IN_TIP && `and ${values.length - MOST_IN_TIP} more`]];
}

function valuesSection(values) {
  if (!values.length) return [];
  const body = element("div"), options = values.map(([name, tensor]) => new Option(`${name || "value"}${tensor.nan ? " (NaN)" : ""}`));
  const menu = element("select", { ariaLabel: "Tensor", hidden: values.length === 1 }, ...options);
  menu.selectedIndex = Math.max(0, values.findIndex(([, tensor]) => tensor.nan));
  menu.onchange = () => {
    const [, tensor] = values[menu.selectedIndex];
    body.replaceChildren(...(tensor.elements ? [heatMap(tensor.elements)] : []), table(tensorRows(tensor)));
  };
  menu.onchange();
  return [element("h3", {}, "Values"), menu, body];
}

function measureRows(node) {
  const { box } = node, around = placeOf(node.parent);
  return [...MEASURES].map(([name, { label, format, of }]) => {
    const number = of(box, around), total = box.total[name]?.[0] ?? (number == null ? "" : format(number));
    if (!total || box.repeats === 1) return [label, total];
    if (name === "numbers") return [label, `${total}, the largest of ${box.repeats}`];
    return [label, `${box.each[name] ? `each: ${box.each[name][0]}\n` : ""}total of ${box.repeats}: ${total}`];
  });
}

// An attention holds its pattern, which is what its last product weighs the values with.
function patternOf(node) {
  const place = placeOf(node), last = node.sheet?.cells.findLast(({ box }) => box?.name === "matmul");
  const wire = place.own.marks?.includes("pattern") && last && node.sheet.wires[last.box.inputs[0]];
  return wire ? valuesOn(place, wire).map(([, tensor]) => ["pattern", tensor]) : [];
}

function describeBox(node, isBrief) {
  const { box, parent } = node, around = placeOf(parent), { own, path, keys } = placeOf(node), params = paramsOf(node);
  const ports = (wires) => {
    const types = wires.map((wire) => parent.sheet.wires[wire].type);
    if (isBrief) return shortened(types.filter(Boolean), 6).join("\n");
    return shortened(wires.map((wire, port) => link(types[port] || "wire", () => select({ node: parent, wire }))), MOST_LINKS);
  };
  const outputs = box.outputs.flatMap((wire, port) => valuesOn(around, parent.sheet.wires[wire]).map(([name, tensor]) =>
    [[box.outputs.length > 1 || !name ? `out ${port}` : "", name].filter(Boolean).join(" "), tensor]));
  const weights = params.flatMap(([name]) => (paramTensors.has(name) ? [[name, paramTensors.get(name)]] : []));
  const listed = params.map(([name, type]) => `${name.startsWith(`${path}.`) ? name.slice(path.length + 1) : name}: ${type}`);
  if (own.moreParams) listed.push(`and ${own.moreParams} more`);
  const nan = data.nan?.box?.startsWith(keys) && !isRun(box);
  return {
    heading: titleOf(node),
    values: isBrief ? outputs : data.nan?.source && nan ? [...weights, ...outputs] : [...patternOf(node), ...outputs, ...weights],
    rows: [
      ["path", path], ["error", box.failure.join("\n")],
      ["NaN", nan && (data.nan.source ? `it comes from ${data.nan.source}` : "the first NaN is made here")],
      ["in", ports(box.inputs)], ["out", ports(box.outputs)], ["with", box.attributes.join("\n")],
      ...measureRows(node), ["source", own.source],
    ],
    params: isBrief ? [] : listed,
  };
}

function describeWire(node, number, isBrief) {
  const wire = node.sheet.wires[number], whole = wholeWire(node, number);
  const ends = (nodes, ports, word) => shortened([
    ...ports.map((port) => element("div", {}, `${word} ${port}`)),
    ...[...nodes].map((end) => (isBrief ? element("div", {}, labelOf(end)) : link(labelOf(end), () => goTo(end)))),
  ], isBrief ? 6 : MOST_LINKS);
  const rows = [
    ["type", wire.type || "unknown"], ["fields", !isBrief && wire.whole], ["from", ends(whole.outputs, whole.boundary.inputs, "input")],
    ["to", ends(whole.inputs, whole.boundary.outputs, "output")],
  ];
  return { heading: wire.name || "wire", rows, values: valuesOn(placeOf(node), wire), params: [] };
}

const describe = ({ node, wire }, isBrief) => (wire == null ? describeBox(node, isBrief) : describeWire(node, wire, isBrief));

function copyMenu(node) {
  const options = placesOf(node).map(({ own }, copy) => new Option(own.name && own.name !== node.box.name ? own.name : `copy ${copy}`));
  const menu = element("select", { id: "copy", ariaLabel: "Copy to show" }, ...options);
  menu.selectedIndex = copyOf(node);
  menu.onchange = () => {
    shownCopy.set(node.address, menu.selectedIndex);
    refresh();
    byId("copy").focus();
  };
  return options.length > 1 ? [menu] : [];
}

const ROLES = {
  layer: "a layer or a block", lookup: "a table lookup", norm: "a norm", function: "a library function",
  primitive: "a primitive", shape: "a change of shape or dtype", control: "a loop, a branch or a repeated run", free: "a free box",
};

function key() {
  const swatch = (colour, kind = "") => element("span", { className: `swatch ${kind}`, style: `background: ${colour}` });
  const roles = new Set(shading ? [] : data.sheets.flatMap(({ cells }) => cells.map(({ box }) => box?.role)));
  const sorts = new Map(data.sheets.flatMap(({ wires }) => wires.map(({ sort, strokes }) => [sort, strokes[0][0]])));
  return [
    element("h3", {}, "Key"),
    table([
      ...Object.entries(ROLES).filter(([role]) => roles.has(role)).map(([role, text]) => [swatch(tone(data.fills[role])), text]),
      ...[...sorts].map(([sort, colour]) => [swatch(tone(colour), "line"), sort && `a wire of ${sort}`]),
      ["●", "a copy"], ["▲", "parameters, and how many"], ["×12", "equal layers in a row"],
      [swatch("var(--match)"), "a match"], [swatch("var(--red-fill)"), "an error, or the first NaN"],
    ]),
    element("h3", {}, "Controls"),
    table([
      ["Click, tap", "select; open a block"], ["Its title", "close a block"], ["Drag, arrows", "pan"], ["Wheel, pinch, + −", "zoom"],
      ["0", "fit"], ["Tab, Enter", "next box; open or close"], ["I, Esc", "to this panel, and back"],
      ["/", "search; Enter and Shift+Enter step"],
    ]),
  ];
}

function showPanel() {
  if (!selection) {
    const ports = (wires) => shortened(wires.map((wire) => {
      const { name, type } = root.sheet.wires[wire];
      return link([name, type].filter(Boolean).join(": ") || "wire", () => select({ node: root, wire }));
    }), MOST_LINKS);
    const totals = [...MEASURES].map(([name, { label }]) => [label, data.total[name]?.[0]]);
    const boundary = table([["in", ports(root.sheet.inputs)], ["out", ports(root.sheet.outputs)], ...totals]);
    return panel.replaceChildren(element("h2", {}, data.title), boundary, ...key());
  }
  const { node, wire } = selection, { heading, rows, values, params } = describe(selection, false);
  const opener = () => element("button", { onclick: () => toggle(node) }, isOpen(node) ? "Close" : "Open");
  panel.replaceChildren(
    element("h2", {}, heading), ...(wire == null ? [...copyMenu(node), ...(node.sheet ? [opener()] : [])] : []), table(rows),
    ...valuesSection(values),
    ...(params.length ? [element("h3", {}, "Parameters"), ...params.map((line) => element("p", {}, line))] : []),
  );
}

function showBreadcrumb() {
  const crumbs = (selection ? lineage(selection.node) : []).flatMap((node) =>
    [" › ", element("button", { onclick: () => goTo(node) }, placeOf(node).own.name || node.box.title)]);
  byId("breadcrumb").replaceChildren(element("button", { onclick: fit }, data.title), ...crumbs);
  byId("breadcrumb").scrollLeft = 1e6;
}

// The inside of a frame has no tip, which would follow the mouse everywhere.
function showTip(event) {
  const holder = event.pointerType === "mouse" && event.target.closest?.(".wire, .box");
  tip.hidden = !holder || (holder.classList.contains("frame") && !event.target.closest(".closes"));
  if (tip.hidden) return;
  if (tip.holder !== holder) {
    const { heading, rows, values } = describe(holder.subject, true);
    tip.replaceChildren(element("b", {}, heading), table([...rows, ...briefRows(values)]));
    tip.holder = holder;
  }
  tip.style.left = tip.style.top = 0;
  tip.style.left = `${clamp(event.clientX + 14, 0, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${clamp(event.clientY + 14, 0, innerHeight - tip.offsetHeight - 8)}px`;
}
