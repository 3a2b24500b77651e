/* Preloaded, it stops the calendar at SECONDS. This is the call by which OpenSSL checks a certificate's dates. */
#include <time.h>

time_t time(time_t *result) {
  if (result) *result = SECONDS;
  return SECONDS;
}
