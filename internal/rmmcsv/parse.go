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

// A TimeParser reads the Time column. The zero value is ready to use.
//
// Many rows share a second, and [time.Parse] would take a quarter of the time that a row takes to read. So the parser
// remembers the latest second, and reads only the microseconds of a row that has it too.
type TimeParser struct {
	secondText string // such as "14:03:07."
	second     time.Duration
}

// Parse reads a time of day. A point, a colon (up to RMM 0.19) or a comma comes before any fraction.
func (p *TimeParser) Parse(field string) (sinceMidnight time.Duration, ok bool) {
	const secondLen, usualLen = len("15:04:05."), len("15:04:05.000000")
	if len(field) == usualLen && field[:secondLen] == p.secondText {
		micros, err := strconv.ParseUint(field[secondLen:], 10, 32)
		return p.second + time.Duration(micros)*time.Microsecond, err == nil
	}
	withPoint := field
	if strings.Count(field, ":") == 3 {
		last := strings.LastIndexByte(field, ':')
		withPoint = field[:last] + "." + field[last+1:]
	}
	clock, err := time.Parse("15:4:5", withPoint)
	if err != nil {
		return 0, false
	}
	sinceMidnight = TimeOfDay(clock)
	if strings.IndexAny(withPoint, ".,") == secondLen-1 {
		p.secondText, p.second = field[:secondLen], sinceMidnight.Truncate(time.Second)
	}
	return sinceMidnight, true
}
