__kernel void stand_out(__global const uchar *frame, __global const uchar *background,
                        __global uchar *mask, int contrast)
{
    size_t i = get_global_id(0);
    mask[i] = frame[i] - background[i] > contrast;
}

// Label 0 is the background.
__kernel void measure(__global const int *labels, __global uint *areas)
{
    int label = labels[get_global_id(0)];
    if (label)
        atomic_inc(&areas[label - 1]);
}
