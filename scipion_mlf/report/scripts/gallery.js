// The class gallery: zoom, contrast, the total of the selected classes, and a class's members.

function setUpGallery(root) {
  const { particleCount, directory } = readJson(root);
  const getControl = (name) => root.querySelector(`[name=${name}]`);
  const checkboxes = [...root.querySelectorAll(".gallery input[type=checkbox]")];

  function updateSelection() {
    const selected = checkboxes.filter((checkbox) => checkbox.checked);
    const count = selected.reduce((sum, checkbox) => sum + Number(checkbox.dataset.particles), 0);
    const numbers = selected.map((checkbox) => Number(checkbox.value)).sort((a, b) => a - b);
    const percent = ((100 * count) / particleCount).toFixed(1);
    getControl("total").value =
      `${selected.length} of ${checkboxes.length} classes selected: ${count} particles (${percent}%)`;
    getControl("command").value = numbers.length
      ? `scipion-mlf select ${directory} selected.star --from-class ${numbers.join(" ")}`
      : "";
  }

  for (const [name, isSelected] of [["all", true], ["none", false]]) {
    getControl(name).onclick = () => {
      checkboxes.forEach((checkbox) => (checkbox.checked = isSelected));
      updateSelection();
    };
  }
  for (const name of ["zoom", "contrast"]) {
    getControl(name).oninput = ({ target }) => root.style.setProperty(`--${name}`, target.value);
  }
  for (const button of root.querySelectorAll("[name=members]")) {
    button.onclick = () => {
      for (const panel of root.querySelectorAll(".members")) {
        panel.hidden = panel.dataset.number !== button.value;
        if (!panel.hidden) panel.scrollIntoView({ block: "nearest" });
      }
    };
  }
  checkboxes.forEach((checkbox) => (checkbox.onchange = updateSelection));
  updateSelection();
}

document.querySelectorAll(".class-gallery").forEach(setUpGallery);
