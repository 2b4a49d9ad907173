// The widget, which joins a view to its kernel. It is small, since a notebook may save it; the view's script is not.

const PARTS = ["status", "charts", "previews"];
const WHY_LOST = "Its kernel was restarted or does not answer. tl.Run(out) shows how the run stands now.";

/** A function that puts a question to the kernel. Other tabs hear the answers too, so each question has an id. */
function channelOf(model) {
  const open = new Map();
  model.on("msg:custom", ({ id, answer, error }) => {
    open.get(id)?.(answer, error);
    open.delete(id);
  });
  return (question) =>
    new Promise((resolve, reject) => {
      const id = Math.random().toString(36);
      open.set(id, (answer, error) => (error ? reject(new Error(error)) : resolve(answer)));
      model.send({ id, question });
    });
}

async function loadScript(model, send) {
  const [loaded, version] = [(window.trainlabScripts ??= {}), model.get("options").script_version];
  if (!loaded[version]) {
    const text = model.get("script") || (await send({ what: "script" }));
    loaded[version] ??= import(URL.createObjectURL(new Blob([text], { type: "text/javascript" })));
  }
  return loaded[version];
}

/**
 * The run has ended and we are still shown, so this page was reloaded and has missed the kernel's update of the cell.
 * In JupyterLab we put the final outputs into the notebook ourselves, so that they are saved. Elsewhere we show them.
 */
async function showEnd(model, el, send) {
  const outputs = JSON.parse(await send({ what: "outputs" }));
  const asHtml = (data) =>
    data["text/html"] ?? `<img style="max-width:100%" src="data:image/png;base64,${data["image/png"]}">`;
  el.innerHTML = outputs.map(asHtml).join("");
  for (const cell of model.widget_manager?.context?.model?.cells ?? []) {
    cell.outputs?.toJSON().forEach(({ metadata }, index) => {
      if (metadata?.trainlab?.name !== model.get("options").name) return;
      cell.outputs.set(index, { output_type: "display_data", data: outputs[metadata.trainlab.place], metadata: {} });
    });
  }
}

async function follow(model, el, send, isOver) {
  const { name, is_live, is_deaf } = model.get("options");
  const { showView } = await loadScript(model, send);
  const first = is_live ? "{}" : await send({ what: "parts" });
  if (isOver()) return;
  const view = showView(el, is_deaf ? null : send, WHY_LOST);
  view.update(first);
  el.append(Object.assign(document.createElement("style"), { textContent: `.${name} { display: none }` }));
  for (const part of PARTS) {
    const update = () => model.get(part) && view.update(`{"${part}": ${model.get(part)}}`);
    model.on(`change:${part}`, update);
    update();
  }
  model.on("comm_live_update", () => view.lose());
  return view;
}

export default {
  render({ model, el }) {
    const send = channelOf(model);
    let view, isRemoved;
    const endIfDue = () => model.get("has_ended") && !isRemoved && showEnd(model, el, send);
    model.on("change:has_ended", () => setTimeout(endIfDue, 500));
    if (model.get("has_ended")) showEnd(model, el, send);
    else follow(model, el, send, () => isRemoved || model.get("has_ended")).then((shown) => (view = shown));
    return () => {
      isRemoved = true;
      view?.close();
    };
  },
};
