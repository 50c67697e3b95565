// A blur, an edge filter and a histogram for grey frames. The host defines RADIUS and BINS.

// Beyond its border, a frame repeats its nearest pixel.
static float pixel(__global const float *frame, int2 at, int2 size)
{
    at = clamp(at, (int2)(0), size - 1);
    return frame[(size_t)at.y * size.x + at.x];
}

// One pass of a separable blur: `step` is (1, 0) along rows and (0, 1) along columns.
__kernel void blur(__global const float *frame, __global float *blurred,
                   __constant float *weights, int2 step, int2 size)
{
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    if (any(at >= size))
        return;
    float sum = 0;
    for (int i = -RADIUS; i <= RADIUS; i++)
        sum += weights[i + RADIUS] * pixel(frame, at + i * step, size);
    blurred[(size_t)at.y * size.x + at.x] = sum;
}

// The length of the gradient, up to 1. `weights` is 3x3 for x, and its transpose serves for y.
__kernel void gradient(__global const float *frame, __global float *edges,
                       __constant float *weights, int2 size)
{
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    if (any(at >= size))
        return;
    float dx = 0, dy = 0;
    for (int row = 0; row < 3; row++)
        for (int column = 0; column < 3; column++) {
            float value = pixel(frame, at + (int2)(column - 1, row - 1), size);
            dx += weights[3 * row + column] * value;
            dy += weights[3 * column + row] * value;
        }
    edges[(size_t)at.y * size.x + at.x] = fmin(sqrt(dx * dx + dy * dy), 1.0f);
}

// Each work-group counts its share of the values, from 0 to 1, and adds that to `counts`.
__kernel void histogram(__global const float *values, uint count, uint share,
                        __global uint *counts, __local uint *tally)
{
    uint me = get_local_id(0), team = get_local_size(0);
    for (uint bin = me; bin < BINS; bin += team)
        tally[bin] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);

    uint start = get_group_id(0) * share, end = min(start + share, count);
    for (uint i = start + me; i < end; i += team)
        atomic_inc(&tally[clamp((int)(values[i] * BINS), 0, BINS - 1)]);
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint bin = me; bin < BINS; bin += team)
        if (tally[bin])
            atomic_add(&counts[bin], tally[bin]);
}
