// This follows edges.cl, and runs its filters on a stack of frames. The third axis picks the frame.

__kernel void blur_stack(__global const float *frames, __global float *blurred,
                         __constant float *weights, int2 step, int2 size)
{
    size_t start = get_global_id(2) * size.x * size.y;
    blur(frames + start, blurred + start, weights, step, size);
}

__kernel void gradient_stack(__global const float *frames, __global float *edges,
                             __constant float *weights, int2 size)
{
    size_t start = get_global_id(2) * size.x * size.y;
    gradient(frames + start, edges + start, weights, size);
}
