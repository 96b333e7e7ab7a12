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
func ParseTime(field string) (sinceMidnight time.Duration, ok bool) {
	if strings.Count(field, ":") == 3 {
		last := strings.LastIndexByte(field, ':')
		field = field[:last] + "." + field[last+1:]
	}
	clock, err := time.Parse("15:4:5", field)
	return TimeOfDay(clock), err == nil
}
