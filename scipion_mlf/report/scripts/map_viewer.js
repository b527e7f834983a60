// The 3D map viewer: an isosurface drawn by Plotly, three slices, and a switch between maps.

const RED = [224, 48, 30], BLUE = [40, 130, 255], NEUTRAL = [205, 205, 200];
const SEQUENTIAL_COLORS = [[49, 84, 180], [80, 190, 220], [240, 235, 140], [245, 140, 60], [200, 30, 40]];
// With Plotly's default epsilons, the normals of small triangles are discarded.
const LIGHTING = {
  ambient: 0.36, diffuse: 0.7, specular: 0.15, roughness: 0.6, fresnel: 0,
  vertexnormalsepsilon: 0, facenormalsepsilon: 0,
};
const FRAME_DURATION_MS = 180;
const SLICE_PIXELS = 160, THUMBNAIL_PIXELS = 84;
const GAIN_FRINGE_FRACTION = 0.25; // of the threshold
const CAMERA_DISTANCE = 2;
// The horizontal, vertical and normal axis of each slice.
const SLICE_AXES = [[0, 1, 2], [0, 2, 1], [1, 2, 0]];

const formatColor = (color) => `rgb(${color})`;
const formatNumber = (value) => String(Number(value.toPrecision(3)));
const clampFraction = (value) => Math.min(Math.max(value, 0), 1);
const mixColors = (first, second, fraction) =>
  first.map((value, channel) => mix(value, second[channel], fraction));

/** Fill a square canvas with `getColor(u, v)`, where both run from -0.5 to 0.5 and v points up. */
function paintCanvas(canvas, size, getColor) {
  canvas.width = canvas.height = size;
  const image = new ImageData(size, size);
  for (let row = 0; row < size; row++) {
    for (let column = 0; column < size; column++) {
      const color = getColor((column + 0.5) / size - 0.5, 0.5 - (row + 0.5) / size);
      if (!color) continue;
      const offset = 4 * (row * size + column);
      for (let channel = 0; channel < 3; channel++) image.data[offset + channel] = color[channel];
      image.data[offset + 3] = 255;
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

class MapViewer {
  constructor(root) {
    Object.assign(this, readJson(root));
    for (const map of this.maps) {
      map.grid = new Grid(map, this.extent);
      if (map.overlay) map.overlay.grid = new Grid(map.overlay, this.extent);
    }
    this.root = root;
    this.scene = root.querySelector(".scene");
    this.sliceFigures = [...root.querySelectorAll(".slices figure")];
    this.switchButtons = [...root.querySelectorAll(".switch button")];
    this.surfaceCache = new Map();
    this.camera = { projection: { type: "orthographic" }, ...this.getInitialView() };
    this.bindControls();
    this.selectMap(0);
    this.drawThumbnails();
  }

  getControl(name) {
    return this.root.querySelector(`[name=${name}]`);
  }

  bindControls() {
    for (const name of ["level", "threshold", "colored", "transparent"]) {
      this.getControl(name)?.addEventListener("input", () => this.scheduleDrawing());
      this.getControl(name)?.addEventListener("change", () => this.drawThumbnails());
    }
    this.switchButtons.forEach((button, index) => (button.onclick = () => this.selectMap(index)));
    this.getControl("frame")?.addEventListener("input", (event) => this.selectMap(+event.target.value));
    this.getControl("play")?.addEventListener("click", () => this.togglePlayback());
    this.sliceFigures.forEach((figure, index) => {
      const canvas = figure.querySelector("canvas");
      const [horizontal, vertical] = SLICE_AXES[index];
      canvas.onclick = (event) => {
        this.position[horizontal] = (event.offsetX / canvas.clientWidth - 0.5) * this.extent;
        this.position[vertical] = (0.5 - event.offsetY / canvas.clientHeight) * this.extent;
        this.drawSlices();
      };
    });
  }

  /** Return a camera that looks along `viewAxis`, with the orientation of that axis's slice. */
  getInitialView() {
    this.viewAxes = SLICE_AXES.find((axes) => axes[2] === this.viewAxis);
    this.viewSign = this.viewAxis === 1 ? -1 : 1; // the side of the camera, in right-handed axes
    const toVector = (axis, length) => ({ x: 0, y: 0, z: 0, ["xyz"[axis]]: length });
    return { eye: toVector(this.viewAxis, this.viewSign * CAMERA_DISTANCE), up: toVector(this.viewAxes[1], 1) };
  }

  selectMap(index) {
    const map = (this.map = this.maps[index]);
    if (!this.position || !this.isMovie) this.position = [...map.feature];
    this.switchButtons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    if (this.isMovie) this.getControl("frame").value = index;
    this.root.querySelector(".caption").textContent = [map.label, map.caption].filter(Boolean).join(": ");
    this.scheduleDrawing();
  }

  /** Play the frames forwards and backwards, or stop. */
  togglePlayback() {
    clearTimeout(this.playbackTimer);
    const button = this.getControl("play");
    const wasPlaying = button.textContent === "Pause";
    button.textContent = wasPlaying ? "Play" : "Pause";
    let direction = 1;
    const showNextFrame = () => {
      const index = this.maps.indexOf(this.map);
      if (!this.maps[index + direction]) direction = -direction;
      this.selectMap(this.maps[index + direction] ? index + direction : index);
      this.playbackTimer = setTimeout(showNextFrame, FRAME_DURATION_MS);
    };
    if (!wasPlaying) showNextFrame();
  }

  /** Draw once per animation frame, however many events a slider sends. */
  scheduleDrawing() {
    this.root.ariaBusy = true;
    cancelAnimationFrame(this.frameRequest);
    this.frameRequest = requestAnimationFrame(async () => {
      this.drawSlices();
      await this.drawScene();
      this.root.ariaBusy = false;
    });
  }

  // The sliders are base-2 logarithms of a factor on each map's initial value.
  getLevel(map) {
    return map.level * 2 ** this.getControl("level").value;
  }

  getThreshold(map) {
    return map.overlay.threshold * 2 ** this.getControl("threshold").value;
  }

  /**
   * Return the factor on positive overlay values that colour the map's surface. Gained density
   * reaches the threshold only inside that surface, so its significant fringe is coloured too.
   */
  getGainFactor(map) {
    const threshold = this.getThreshold(map);
    return Math.max(threshold / Math.max(GAIN_FRINGE_FRACTION * threshold, this.coloring.minThreshold / 0.75), 1);
  }

  isColored(map) {
    return Boolean(map.overlay) && this.getControl("colored").checked;
  }

  /** Return a function that mixes an RGB colour with the overlay's colour at (x, y, z). */
  createTint(map, opacity, isSurface = false) {
    if (!this.isColored(map)) return (base) => base;
    const { grid, range } = map.overlay;
    if (this.coloring.isSigned) {
      const threshold = this.getThreshold(map), gainFactor = isSurface ? this.getGainFactor(map) : 1;
      return (base, x, y, z) => {
        const value = grid.interpolate(x, y, z);
        const strength = clampFraction((Math.max(gainFactor * value, -value) / threshold - 0.75) / 0.35);
        return strength ? mixColors(base, value > 0 ? RED : BLUE, opacity * strength) : base;
      };
    }
    return (base, x, y, z) => {
      const fraction = clampFraction((grid.interpolate(x, y, z) - range[0]) / (range[1] - range[0]));
      const step = 0.9999 * fraction * (SEQUENTIAL_COLORS.length - 1), index = step | 0;
      return mixColors(base, mixColors(SEQUENTIAL_COLORS[index], SEQUENTIAL_COLORS[index + 1], step - index), opacity);
    };
  }

  createSurfaceTrace(grid, level, sign, style) {
    const key = sign > 0 ? grid : grid.values;
    if (this.surfaceCache.get(key)?.level !== level) {
      this.surfaceCache.set(key, { level, mesh: grid.extractSurface(level, sign) });
    }
    const { mesh } = this.surfaceCache.get(key);
    const lightposition = { x: -8e4, y: 1e5, z: -450 }; // in clip space, whose depth is compressed
    return { type: "mesh3d", ...mesh, hoverinfo: "skip", lighting: LIGHTING, lightposition, ...style };
  }

  createTraces() {
    const { map, coloring } = this;
    const opacity = this.getControl("transparent").checked ? 0.25 : 1;
    const surface = this.createSurfaceTrace(map.grid, this.getLevel(map), 1, { opacity });
    if (!this.isColored(map)) {
      // A trace that Plotly has coloured by intensity ignores `color` in later updates.
      const colorscale = [0, 1].map((fraction) => [fraction, formatColor(NEUTRAL)]);
      return [{ ...surface, intensity: surface.z, colorscale, showscale: false }];
    }
    const { grid } = map.overlay;
    surface.intensity = surface.x.map((x, index) => grid.interpolate(x, surface.y[index], surface.z[index]));
    if (!coloring.isSigned) {
      [surface.cmin, surface.cmax] = map.overlay.range;
      surface.colorscale = SEQUENTIAL_COLORS.map((color, index, colors) => [index / (colors.length - 1), formatColor(color)]);
      surface.colorbar = { title: { text: coloring.unit }, thickness: 14, len: 0.6, x: 0.9 };
      return [surface];
    }
    const threshold = this.getThreshold(map);
    const gainFactor = this.getGainFactor(map);
    surface.intensity = surface.intensity.map((value) => (value > 0 ? gainFactor * value : value));
    const stops = [[0, BLUE], [0.16, NEUTRAL], [0.84, NEUTRAL], [1, RED]];
    surface.colorscale = stops.map(([fraction, color]) => [fraction, formatColor(color)]);
    return [
      { ...surface, cmin: -1.1 * threshold, cmax: 1.1 * threshold, showscale: false },
      this.createSurfaceTrace(grid, threshold, 1, { color: formatColor(RED) }),
      this.createSurfaceTrace(grid, threshold, -1, { color: formatColor(BLUE) }),
    ];
  }

  async drawScene() {
    const { map, coloring } = this;
    this.getControl("levelValue").value = formatNumber(this.getLevel(map));
    if (this.getControl("threshold")) {
      const text = map.overlay ? `±${formatNumber(this.getThreshold(map))} ${coloring.unit}` : "none";
      this.getControl("thresholdValue").value = text;
    }
    const axis = { visible: false, showspikes: false, range: [-this.extent / 2, this.extent / 2] };
    const scene = {
      xaxis: { ...axis }, yaxis: { ...axis }, zaxis: { ...axis },
      aspectmode: "manual", aspectratio: { x: 2.1, y: 2.1, z: 2.1 },
      camera: this.camera, dragmode: "orbit", hovermode: false,
    };
    // Plotly records the user's rotation and zoom in the layout, so the same one is passed again.
    const layout = this.scene.layout ?? { scene, margin: { l: 0, r: 0, t: 0, b: 0 }, uirevision: 1 };
    const traces = this.createTraces().filter((trace) => trace.i.length);
    await Plotly.react(this.scene, traces.length ? traces : [{ type: "mesh3d", x: [], y: [], z: [] }], layout, {
      ...PLOTLY_CONFIG, modeBarButtons: [["toImage", "resetCameraLastSave3d"]],
    });
  }

  drawSlices() {
    const { map, extent } = this;
    const scaleBarLength = [500, 200, 100, 50, 20, 10, 5, 2, 1].find((length) => length < 0.35 * extent) ?? 1;
    // A shared contour level gives the maps one grey scale.
    const { low, high } = this.maps.find((other) => other.level === map.level);
    const applyTint = this.createTint(map, 0.55);
    const minTintedValue = this.coloring.isSigned ? -Infinity : this.getLevel(map);
    SLICE_AXES.forEach(([horizontal, vertical, normal], index) => {
      const canvas = this.sliceFigures[index].querySelector("canvas");
      const point = [...this.position];
      paintCanvas(canvas, SLICE_PIXELS, (u, v) => {
        point[horizontal] = u * extent;
        point[vertical] = v * extent;
        const value = map.grid.interpolate(point[0], point[1], point[2]);
        const grey = (255 * (value - low)) / (high - low), color = [grey, grey, grey];
        return value > minTintedValue ? applyTint(color, point[0], point[1], point[2]) : color;
      });
      const context = canvas.getContext("2d");
      context.fillStyle = "#ffd54a";
      const column = (0.5 + this.position[horizontal] / extent) * SLICE_PIXELS;
      const row = (0.5 - this.position[vertical] / extent) * SLICE_PIXELS;
      for (const start of [0, SLICE_PIXELS - 7]) {
        context.fillRect(column - 0.5, start, 1, 7);
        context.fillRect(start, row - 0.5, 7, 1);
      }
      const scaleBar = this.sliceFigures[index].querySelector(".scale-bar");
      scaleBar.style.width = `${(100 * scaleBarLength) / extent}%`;
      scaleBar.textContent = `${scaleBarLength} Å`;
      this.sliceFigures[index].querySelector("figcaption").textContent =
        `${"xyz"[normal]} = ${Math.round(this.position[normal])} Å`;
    });
  }

  /** Draw the switch's thumbnails in tasks of their own, so that the page stays responsive. */
  drawThumbnails(index = 0) {
    clearTimeout(this.thumbnailTimer);
    if (index === this.switchButtons.length) return;
    this.thumbnailTimer = setTimeout(() => {
      this.drawThumbnail(this.switchButtons[index].querySelector("canvas"), this.maps[index]);
      this.drawThumbnails(index + 1);
    });
  }

  /** Ray-cast the surfaces of `map` along the initial view. */
  drawThumbnail(canvas, map) {
    const { extent, viewSign } = this, { grid } = map;
    const [horizontal, vertical, normal] = this.viewAxes, point = [0, 0, 0];
    const level = this.getLevel(map), step = Math.max(grid.spacing, extent / 64);
    const threshold = this.isColored(map) && this.coloring.isSigned ? this.getThreshold(map) : 0;
    const applyTint = this.createTint(map, 1, true);
    // Moves `point`, and is positive inside a surface. `depth` increases away from the camera.
    const getExcess = (right, up, depth) => {
      point[horizontal] = right;
      point[vertical] = up;
      point[normal] = -viewSign * depth;
      const x = point[0], y = point[1], z = point[2];
      const excess = grid.interpolate(x, y, z) / level;
      return Math.max(excess, threshold && Math.abs(map.overlay.grid.interpolate(x, y, z)) / threshold) - 1;
    };
    paintCanvas(canvas, THUMBNAIL_PIXELS, (u, v) => {
      const right = u * extent, up = v * extent;
      for (let depth = -extent / 2, previous = -1; depth < extent / 2; depth += 1.5 * step) {
        const excess = getExcess(right, up, depth);
        if (excess > 0) {
          const hit = depth - (1.5 * step * excess) / (excess - previous);
          const getSlope = (a, b, c) => getExcess(right + a, up + b, hit + c) - getExcess(right - a, up - b, hit - c);
          const gradient = [getSlope(step, 0, 0), getSlope(0, step, 0), getSlope(0, 0, step)];
          const light = (0.35 * gradient[0] - 0.45 * gradient[1] + 0.82 * gradient[2]) / Math.hypot(...gradient);
          getExcess(right, up, hit);
          const color = applyTint(NEUTRAL, ...point);
          return color.map((value) => value * (0.35 + 0.7 * Math.max(light || 0, 0)));
        }
        previous = excess;
      }
      return null;
    });
  }
}

for (const root of document.querySelectorAll(".map-viewer")) root.viewer = new MapViewer(root);
