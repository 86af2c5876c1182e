// Finds boxes by a word, or by a path or pattern as `Diagram.paths` does. check/paths.py has the same matcher.

const MOST_FOUND = 10000;
const nothingFound = () => ({ query: "", list: [], boxes: new Set(), holders: new Set(), current: -1 });
// `boxes` and `holders` have an address and the path around it, since a stack shows one copy at a time.
let found = nothingFound();
const currentMatch = () => found.list[found.current]?.node;

// A state is the positions in the pattern that a path has reached.
function patternSearch(text, isLoose, entersLibrary) {
  const body = `.${text.replace(/^\//, "").replaceAll(" / ", ".")}`;
  const pattern = (isLoose && !text.startsWith("/") ? `*${body}` : body).replace(/\*+/g, "*");
  const onlyLayers = /[./]\*$/.test(`.${text}`);
  const skipping = (positions) => positions.flatMap((at) => (pattern[at] === "*" ? [at, at + 1] : [at]));
  const after = (state, names) => [...new Set(names.flatMap((name) => {
    let positions = state;
    for (const character of name ? `.${name}`.split("") : []) {
      const going = skipping(positions).filter((at) => pattern[at] === "*" || pattern[at] === character);
      positions = [...new Set(going.map((at) => at + (pattern[at] !== "*")))];
    }
    return positions;
  }))].filter((at) => ".*".includes(pattern[at] ?? "")).sort();
  const reaches = (state, names) => skipping(after(state, names.filter(Boolean))).includes(pattern.length);
  return {
    start: [0],
    step(state, box, own) {
      const names = [own.path, ...(isLoose && own.path ? own.aliases?.slice(0, 1) ?? [] : [])];
      // A parameter or a mark has no box, so it is found at the one that holds it.
      const params = (own.params ?? []).map(([path]) => path).filter((path) =>
        !path.startsWith("/") && (box.isLibrary || box.sheet == null));
      const isHit = (!onlyLayers || box.isCall) && reaches(state, names);
      if (isHit || (!onlyLayers && reaches(state, [...own.marks ?? [], ...params]))) return { isHit: true };
      if (box.isLibrary && !entersLibrary) return {};
      const next = after(state, isLoose ? [...names, ...(own.prefix ? [] : [""])] : [own.inside]);
      return next.length ? { next } : {};
    },
  };
}

function wordSearch(text) {
  const word = text.toLowerCase();
  const step = (state, box, own) => {
    const words = [own.name, box.title, ...(box.repeats > 1 && own.name !== box.name ? [] : [box.caption]), ...own.aliases ?? [], ...own.marks?.filter((mark) => mark === text) ?? []];
    return { isHit: words.join(" ").toLowerCase().includes(word), next: state };
  };
  return { start: [], step };
}

function matchesOf({ start, step }) {
  const list = [], barren = new Set();
  const visit = (parent, around, state, trail) => {
    const key = `${parent.box?.sheet} ${state} ${around.runs}`, before = list.length;
    if (barren.has(key)) return;
    for (const node of childrenOf(parent)) {
      if (!node.box) continue;
      placesOf(node, around).forEach((place, copy) => {
        if (list.length >= MOST_FOUND) return;
        const { isHit, next } = isRun(node.box) ? { next: state } : step(state, node.box, place.own);
        const here = [...trail, { node, copy, tag: `${node.address} ${around.inside}` }];
        if (isHit) list.push({ node, trail: here, path: place.path || node.box.title, names: place.own.aliases ?? [] });
        if (next && node.sheet) visit(node, place, next, here);
      });
    }
    if (list.length === before) barren.add(key);
  };
  visit(root, TOP, start, []);
  return list;
}

// A path is tried from the top, then at any depth, then inside library operations, and then as the start of others.
function search(query) {
  const isPath = /[./*]/.test(query) && (/[\p{L}\d]/u.test(query) || query === "*");
  const asPath = [[query, false, false], [query, true, false], [query, true, true], [`${query.replace(/\.$/, "")}.*`, true, false]];
  found = { ...nothingFound(), query };
  for (const way of query ? [...(isPath ? asPath.map((each) => patternSearch(...each)) : []), wordSearch(query)] : []) {
    if (!found.list.length) found.list = matchesOf(way);
  }
  if (!isPath) found.list.sort((a, b) => b.names.includes(query) - a.names.includes(query));
  for (const { trail } of found.list) {
    trail.forEach(({ tag }, level) => (level < trail.length - 1 ? found.holders : found.boxes).add(tag));
  }
}

function showFound() {
  const { query, list, current } = found, count = `${list.length}${list.length >= MOST_FOUND ? "+" : ""}`;
  byId("found").textContent = current >= 0 ? `${current + 1} of ${count}: ${list[current].path}` : query && `${count} found`;
  byId("previous").hidden = byId("next").hidden = !list.length;
}
