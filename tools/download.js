// A notebook's links into the site are relative, because only the browser knows the site's address.
// They are completed here, as the notebook is saved. A page opened as a file may not fetch.
addEventListener("DOMContentLoaded", () => {
  const button = document.querySelector("a.btn-download-source-button[href$='.ipynb']");
  if (!button) return;
  button.download = button.href.split("/").pop();
  if (location.protocol === "file:") return;
  button.addEventListener("click", async (event) => {
    event.preventDefault();
    const stored = await (await fetch(button.href)).text();
    const notebook = stored.replaceAll("](../", `](${new URL("..", location)}`);
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([notebook], { type: "application/x-ipynb+json" }));
    link.download = button.download;
    link.click();
  });
});
