/* Lambdas have those of its functions that this declares. */
#include <offpath_lambda.h>
