// Blurs along the planes. `slab` has RADIUS more planes at each end than `output`: its halos.
__kernel void blur_planes(__global const float *slab, __global float *output,
                          __global const float *weights)
{
    size_t area = get_global_size(0), i = get_global_id(1) * area + get_global_id(0);
    float sum = 0;
    for (int k = 0; k <= 2 * RADIUS; k++)
        sum += weights[k] * slab[i + k * area];
    output[i] = sum;
}

// Blurs along an axis within the planes, which has `length` voxels that are `stride` apart.
// The outermost voxel stands for those beyond it.
__kernel void blur_within(__global const float *input, __global float *output,
                          __global const float *weights, long length, long stride)
{
    long i = get_global_id(0), place = i / stride % length;
    float sum = 0;
    for (int k = -RADIUS; k <= RADIUS; k++) {
        long neighbour = clamp(place + k, 0L, length - 1);
        sum += weights[k + RADIUS] * input[i + (neighbour - place) * stride];
    }
    output[i] = sum;
}
