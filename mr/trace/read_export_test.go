package trace

// ReadWithFillerLimit lets tests reach that limit with little input.
var ReadWithFillerLimit = read
