// Cubic 8-bit grids and their isosurfaces. Positions are (x, y, z) in Å from the central voxel.

const mix = (first, second, fraction) => first + fraction * (second - first);

class Grid {
  /** `encoded` is from `_encode_grid` in map_viewer.py, and `extent` is the edge in Å. */
  constructor(encoded, extent) {
    const bytes = atob(encoded.data);
    const scale = (encoded.high - encoded.low) / 255;
    this.values = new Float32Array(bytes.length);
    for (let index = 0; index < bytes.length; index++) {
      this.values[index] = encoded.low + scale * bytes.charCodeAt(index);
    }
    this.size = encoded.size;
    this.center = Math.floor(encoded.size / 2);
    this.spacing = extent / encoded.size;
  }

  /** Return the fractional index of a coordinate, clamped to the grid. */
  getIndex(coordinate) {
    return Math.min(Math.max(coordinate / this.spacing + this.center, 0), this.size - 1.001);
  }

  /** Interpolate trilinearly. */
  interpolate(x, y, z) {
    const { size, values } = this;
    const u = this.getIndex(x), v = this.getIndex(y), w = this.getIndex(z);
    const du = u - (u | 0), dv = v - (v | 0), dw = w - (w | 0);
    const near = (u | 0) + size * ((v | 0) + size * (w | 0)), far = near + size * size;
    const front = mix(mix(values[near], values[near + 1], du), mix(values[near + size], values[near + size + 1], du), dv);
    const back = mix(mix(values[far], values[far + 1], du), mix(values[far + size], values[far + size + 1], du), dv);
    return mix(front, back, dw);
  }

  /**
   * Return the vertices x, y, z and the triangles i, j, k of the surface `sign` * value = `level`.
   *
   * Surface nets (Gibson 1998) put a vertex in each cell that the surface crosses, and a quad on
   * each crossed edge. Plotly's own isosurface trace takes seconds for a grid of this size.
   */
  extractSurface(level, sign = 1) {
    const { size, values } = this;
    const strides = [1, size, size * size];
    const offsets = [0, 1, 2, 3, 4, 5, 6, 7].map(
      (corner) => (corner & 1) + size * ((corner >> 1) & 1) + size * size * (corner >> 2),
    );
    const vertexIndices = new Int32Array(values.length);
    const corners = new Float32Array(8);
    const mesh = { x: [], y: [], z: [], i: [], j: [], k: [] };
    for (let z = 0; z < size - 1; z++) {
      for (let y = 0; y < size - 1; y++) {
        for (let x = 0, cell = size * (y + size * z); x < size - 1; x++, cell++) {
          let insideBits = 0;
          for (let corner = 0; corner < 8; corner++) {
            corners[corner] = sign * values[cell + offsets[corner]] - level;
            if (corners[corner] > 0) insideBits |= 1 << corner;
          }
          if (insideBits === 0 || insideBits === 255) continue;
          const voxel = [x, y, z];
          const offset = averageEdgeCrossings(corners);
          vertexIndices[cell] = mesh.x.length;
          [mesh.x, mesh.y, mesh.z].forEach((coordinates, axis) =>
            coordinates.push((voxel[axis] + offset[axis] - this.center) * this.spacing),
          );
          for (let axis = 0; axis < 3; axis++) {
            let first = (axis + 1) % 3, second = (axis + 2) % 3;
            const isCrossed = corners[0] > 0 !== corners[1 << axis] > 0;
            if (!isCrossed || voxel[first] === 0 || voxel[second] === 0) continue;
            if (corners[0] <= 0) [first, second] = [second, first]; // normals point outwards
            const opposite = vertexIndices[cell - strides[first] - strides[second]];
            mesh.i.push(vertexIndices[cell], vertexIndices[cell]);
            mesh.j.push(vertexIndices[cell - strides[first]], opposite);
            mesh.k.push(opposite, vertexIndices[cell - strides[second]]);
          }
        }
      }
    }
    return mesh;
  }
}

/** Return the mean position, within a unit cell, of the zero crossings on its edges. */
function averageEdgeCrossings(corners) {
  const sum = [0, 0, 0];
  let crossingCount = 0;
  for (let start = 0; start < 8; start++) {
    for (let axis = 0; axis < 3; axis++) {
      const end = start | (1 << axis);
      if (corners[start] > 0 === corners[end] > 0) continue;
      sum[0] += start & 1;
      sum[1] += (start >> 1) & 1;
      sum[2] += start >> 2;
      sum[axis] += corners[start] / (corners[start] - corners[end]);
      crossingCount++;
    }
  }
  return sum.map((value) => value / crossingCount);
}
