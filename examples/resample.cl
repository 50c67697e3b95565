// Each output pixel (x, y) shows the point (dot(to_x, p), dot(to_y, p)) of `source`, where
// p = (x, y, 1). The sampler interpolates, and decides what lies beyond the border.
__kernel void warp(__read_only image2d_t source, sampler_t sampler, __global float *output,
                   float3 to_x, float3 to_y)
{
    size_t x = get_global_id(0), y = get_global_id(1);
    float3 p = (float3)(x, y, 1);
    // To a sampler, the centre of the first pixel is at 0.5.
    float2 at = (float2)(dot(to_x, p), dot(to_y, p)) + 0.5f;
    output[y * get_global_size(0) + x] = read_imagef(source, sampler, at).x;
}
