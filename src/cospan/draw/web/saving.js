// Saves what is in view, without the empty paper around it, as a file that needs nothing of this page.

const SAVED_STYLES = ["fill", "stroke", "stroke-width", "stroke-opacity", "stroke-dasharray"];
const SCALE_SIZE = { width: 242, height: 64 };

function viewAsSvg() {
  paint(true);
  const view = seen(), whole = boundsOf(root), { zoom } = camera, copy = stage.cloneNode(true);
  const x = Math.max(view.x, whole.x - MARGIN), y = Math.max(view.y, whole.y - MARGIN), head = shading ? SCALE_SIZE.height : 0;
  const reach = (start, length, from) => Math.ceil(zoom * (Math.min(view[start] + view[length], whole[start] + whole[length] + MARGIN) - from));
  const width = Math.max(reach("x", "width", x), shading ? SCALE_SIZE.width : 1), height = Math.max(reach("y", "height", y), 1);
  const styled = stage.querySelectorAll(".outline, .grip");
  copy.querySelectorAll(".outline, .grip").forEach((shape, index) => {
    const style = getComputedStyle(styled[index]);
    for (const name of SAVED_STYLES) shape.setAttribute(name, style.getPropertyValue(name));
  });
  paint();
  for (const unseen of copy.querySelectorAll(".handle, .grip[stroke-opacity='0']")) unseen.remove();
  const [drawing, scale] = copy.children, paper = getComputedStyle(document.body).backgroundColor;
  drawing.setAttribute("transform", `translate(${-x * zoom} ${head - y * zoom}) scale(${zoom})`);
  copy.prepend(add(copy, "rect", { width, height: height + head, fill: paper }));
  if (shading) scale.prepend(add(scale, "rect", { width, height: head, fill: paper }));
  for (const each of [copy, ...copy.querySelectorAll("*")]) {
    for (const name of each.getAttributeNames()) if (/^(id|class|tabindex|role|aria-.*|data-.*)$/.test(name)) each.removeAttribute(name);
  }
  const size = { width, height: height + head, viewBox: `0 0 ${width} ${height + head}` };
  for (const name in size) copy.setAttribute(name, size[name]);
  return new XMLSerializer().serializeToString(copy);
}

function download(blob, suffix) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: `${data.title}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

const saveSvg = () => download(new Blob([viewAsSvg()], { type: "image/svg+xml" }), "svg");

async function savePng() {
  const image = element("img", { src: `data:image/svg+xml;charset=utf-8,${encodeURIComponent(viewAsSvg())}` });
  await image.decode();
  const canvas = element("canvas", { width: 2 * image.width, height: 2 * image.height });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  canvas.toBlob((blob) => download(blob, "png"));
}
