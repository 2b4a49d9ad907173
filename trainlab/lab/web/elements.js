// What the other files share. They are joined into one module, after plotly.js; see nbs/lab/06_view.ipynb.

/** An element. Strings among the children become text, never HTML. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

/** Show HTML that Python has escaped. Left alone while it is the same, it keeps its selection and open folds. */
function setHtml(target, html) {
  if (target.shownHtml !== html) target.innerHTML = target.shownHtml = html;
}

/** Read what Python's `to_json` wrote. */
function parse(text) {
  return JSON.parse(text, (_, value) => {
    if (typeof value?.float64 !== "string") return value;
    const characters = atob(value.float64);
    const bytes = new Uint8Array(characters.length);
    for (let n = 0; n < bytes.length; n++) bytes[n] = characters.charCodeAt(n);
    return Array.from(new Float64Array(bytes.buffer));
  });
}
