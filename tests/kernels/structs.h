#ifndef STRUCTS_H
#define STRUCTS_H
typedef float real;
typedef struct { real gain; int shift; } included;
#endif
