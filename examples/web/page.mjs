const [chooser, status, result] = ["picture", "status", "result"].map((id) => document.getElementById(id));
const worker = new Worker(new URL("worker.mjs", import.meta.url), { type: "module" });

chooser.addEventListener("change", () => {
  if (chooser.files.length) worker.postMessage(chooser.files[0]);
});

worker.addEventListener("error", () => (status.textContent = "The network could not be started."));

worker.addEventListener("message", ({ data: { picture, mask, share, milliseconds, variant, error } }) => {
  result.hidden = Boolean(error);
  if (error) {
    status.textContent = `That did not work: ${error}`;
    return;
  }
  const context = Object.assign(result, { width: picture.width, height: picture.height }).getContext("2d");
  context.drawImage(picture, 0, 0);
  context.globalCompositeOperation = "destination-in";
  context.drawImage(mask, 0, 0, picture.width, picture.height);
  const time = `${milliseconds.toFixed(1)} ms on ${variant}`;
  status.textContent = `People cover ${Math.round(100 * share)}% of the picture (${time}).`;
});
