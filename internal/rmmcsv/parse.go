package rmmcsv

import (
	"strconv"
	"strings"
	"time"
)

// ParseAction reads the Action column, in any letter case.
func ParseAction(field string) (a Action, ok bool) {
	for a, name := range actionNames {
		if len(field) == len(name) && (field == name || strings.EqualFold(field, name)) {
			return Action(a), true
		}
	}
	return 0, false
}

// ParseHandle reads the Pointer or Stream column: hex after 0x, else decimal, or the C library's "(nil)".
func ParseHandle(field string) (handle uint64, ok bool) {
	base := 10
	if len(field) > 2 && field[0] == '0' && (field[1] == 'x' || field[1] == 'X') {
		field, base = field[2:], 16
	} else if len(field) == len("(nil)") && strings.EqualFold(field, "(nil)") {
		return 0, true
	}
	handle, err := strconv.ParseUint(field, base, 64)
	return handle, err == nil
}

// ParseTime reads the Time column. A point, a colon (up to RMM 0.19) or a comma comes before any fraction.
// It does not call [time.Parse], which makes a whole log take a third longer to read.
func ParseTime(field string) (sinceMidnight time.Duration, ok bool) {
	var parts [4]time.Duration // hours, minutes, seconds, fraction
	part, digits := 0, 0
	for i := range len(field) {
		switch c := field[i]; {
		case '0' <= c && c <= '9' && (digits < 2 || part == 3 && digits < 9):
			parts[part], digits = parts[part]*10+time.Duration(c-'0'), digits+1
		case digits > 0 && (c == ':' && part < 3 || (c == '.' || c == ',') && part == 2):
			part, digits = part+1, 0
		default:
			return 0, false
		}
	}
	if part < 2 || digits == 0 {
		return 0, false
	}
	for ; digits < 9; digits++ {
		parts[3] *= 10
	}
	return parts[0]*time.Hour + parts[1]*time.Minute + parts[2]*time.Second + parts[3], true
}
